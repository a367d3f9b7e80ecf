#pragma once

#include "backend/cuda/hardware/threads.cuh"
#include "base/numbers.h"

// A "pair" is two 16-bit numbers in a word, the first in the low half. Conversions round to nearest, ties to even.
// <cmath>'s float functions and the vector types (float2, float4, uint2, uint4) need no wrapper.
namespace dunlin::cuda {

DUNLIN_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
DUNLIN_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
DUNLIN_DEVICE int count_bits(uint32_t word) { return __popc(word); }
DUNLIN_DEVICE int leading_zeros(uint32_t word) { return __clz(static_cast<int>(word)); }
DUNLIN_DEVICE uint32_t rotate_left(uint32_t word, int bits) { return __funnelshift_l(word, word, bits); }
// Nibble i of the selector picks byte i of the result, from the eight bytes of (low, high).
DUNLIN_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// Never fused into a following addition.
DUNLIN_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DUNLIN_DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }

// Within two units in the last place; subnormal results are zero.
DUNLIN_DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
DUNLIN_DEVICE float fast_inverse(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DUNLIN_DEVICE uint32_t bf16_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DUNLIN_DEVICE uint32_t f16_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DUNLIN_DEVICE float f16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Subnormal factors count in full.
DUNLIN_DEVICE uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
#endif
  return product;
}

DUNLIN_DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// The pair that holds one half of `pair` twice. Products take this for free.
template <int kHalf>
DUNLIN_DEVICE uint32_t both_halves(uint32_t pair) {
  uint32_t both;
  if constexpr (kHalf == 0) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(both) : "r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(both) : "r"(pair));
  }
  return both;
}

// Two E4M3 codes, the first in the low byte. Saturates at 448.
DUNLIN_DEVICE uint16_t e4m3_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(first), "f"(second));
  return codes;
#else
  return float_to_e4m3(first) | float_to_e4m3(second) << 8;
#endif
}

// Exact. Before sm_89 the NaN codes give 480.
DUNLIN_DEVICE uint32_t e4m3_to_f16_pair(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
#else
  const uint32_t spread = pick_bytes(codes, 0, 0x1404);
  return multiply_f16_pairs((spread & 0x80008000) | (spread >> 1 & 0x3F803F80), 0x5C005C00);
#endif
}

}  // namespace dunlin::cuda
