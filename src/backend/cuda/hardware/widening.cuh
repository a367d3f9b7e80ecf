#pragma once

#include "backend/cuda/hardware/arithmetic.cuh"

namespace dunlin::cuda {

// e4m3_to_f16_pair() of a word's upper half, without the shift that the compiler would add.
DUNLIN_DEVICE uint32_t upper_e4m3_to_f16_pair(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; cvt.rn.f16x2.e4m3x2 %0, high;}" : "=r"(pair) : "r"(codes));
  return pair;
#else
  return e4m3_to_f16_pair(static_cast<uint16_t>(codes >> 16));
#endif
}

}  // namespace dunlin::cuda
