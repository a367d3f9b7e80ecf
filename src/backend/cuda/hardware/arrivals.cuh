#pragma once

#include "backend/cuda/hardware/threads.cuh"

namespace dunlin::cuda {

// Counts an arrival, and says whether it was the last of `expected`, which leaves the counter at zero again. Global
// writes from before each arrival are then visible. It takes one fence, where fence_device() on either side takes two.
DUNLIN_DEVICE bool count_arrival(int* counter, int expected) {
  int earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier == expected - 1;
}

}  // namespace dunlin::cuda
