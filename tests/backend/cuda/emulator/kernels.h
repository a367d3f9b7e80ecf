#pragma once

#include <span>

#include "backend/cuda/emulator/block.h"

namespace dunlin::cuda::emulator {

// Throws if the chip would refuse it.
void check_launch(const Launch& launch);

// Runs neighbouring kernels of a stream, each one's blocks in an order that `seed` picks. Where a kernel may start
// early, its first block runs up to wait_for_earlier_kernels() before the kernels ahead of it. That block also rests
// after its first atomic operation on global memory, until all the others have ended. Not thread-safe.
void run_kernels(std::span<const Launch* const> launches, uint64_t seed);

}  // namespace dunlin::cuda::emulator
