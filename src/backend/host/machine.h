#pragma once

#include <cstdint>

// What this process may use of the machine, within its affinity mask and its container's limits.
namespace dunlin::host {

int usable_cores();
uint64_t usable_memory_bytes();

}  // namespace dunlin::host
