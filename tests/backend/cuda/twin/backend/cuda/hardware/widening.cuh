#pragma once

#include "backend/cuda/hardware/arithmetic.cuh"

namespace dunlin::cuda {

inline uint32_t upper_e4m3_to_f16_pair(uint32_t codes) { return e4m3_to_f16_pair(static_cast<uint16_t>(codes >> 16)); }

}  // namespace dunlin::cuda
