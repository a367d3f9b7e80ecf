#pragma once

#include <bit>
#include <cmath>

#include "backend/cuda/hardware/threads.cuh"
#include "base/numbers.h"

namespace dunlin::cuda {

inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int count_bits(uint32_t word) { return std::popcount(word); }
inline int leading_zeros(uint32_t word) { return std::countl_zero(word); }
inline uint32_t rotate_left(uint32_t word, int bits) { return std::rotl(word, bits); }

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto picked = [&](int i) {
    return static_cast<uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  };
  return picked(0) | picked(1) | picked(2) | picked(3);
}

inline float rounded_product(float a, float b) { return a * b; }
float inverse_sqrt(float value);
float fast_exp2(float value);
float fast_inverse(float value);

uint32_t bf16_pair(float first, float second);
uint32_t f16_pair(float first, float second);

inline float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  // Subnormal float32 arithmetic is slow on many processors, so small values go through an integer.
  const uint32_t wide = magnitude < 0x400    ? bits_of(static_cast<float>(magnitude) * 0x1p-24F)
                        : magnitude < 0x7C00 ? (magnitude << 13) + (112 << 23)
                                             : magnitude << 13 | 0x7F800000;
  return float_of(wide | (bits & 0x8000U) << 16);
}

uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b);
uint32_t multiply_f16_pairs(uint32_t a, uint32_t b);

template <int kHalf>
uint32_t both_halves(uint32_t pair) {
  return (pair >> 16 * kHalf & 0xFFFF) * 0x10001;
}

uint16_t e4m3_pair(float first, float second);
uint32_t e4m3_to_f16_pair(uint16_t codes);

}  // namespace dunlin::cuda
