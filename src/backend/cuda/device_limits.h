#pragma once

#include <string>

#include "backend/cuda/runtime.h"

namespace dunlin::cuda {

// The most that a device was seen to do. No operation can be expected to do more.
struct DeviceLimits {
  double read_bytes_per_second = 0;
  double matmul_flops_per_second = 0;  // in BF16; 0 without a library to measure it
  std::string matmul_source;           // the library, or why there is none
};

// Of the device that this thread chose.
DeviceLimits measure_limits(const Chip& chip);

}  // namespace dunlin::cuda
