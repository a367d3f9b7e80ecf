#pragma once

#include <cstdint>

namespace dunlin {

using TokenId = int32_t;

}  // namespace dunlin
