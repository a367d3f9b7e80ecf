#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

// Scalar definitions of the number formats. Vector kernels are tested against these.
namespace dunlin {

constexpr float kE4m3Max = 448;

template <class T>
constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

constexpr float e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7F;
  if (magnitude == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  const float value = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                    : std::bit_cast<float>((magnitude << 20) + (uint32_t{120} << 23));
  return (code & 0x80) != 0 ? -value : value;
}

// Rounds to nearest, ties to even, and saturates at 448.
constexpr uint8_t float_to_e4m3(float value) {
  const uint32_t unsigned_bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
  if (unsigned_bits > 0x7F800000) return 0x7F;
  const float magnitude = std::min(std::bit_cast<float>(unsigned_bits), float{kE4m3Max});
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  // Adding 2^14 leaves the count of 2^-9 steps in the lowest bits.
  const uint32_t code = magnitude < 0x1p-6F ? std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 0xF
                                            : ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3);
  return static_cast<uint8_t>(code | (std::bit_cast<uint32_t>(value) >> 24 & 0x80));
}

constexpr float e8m0_to_float(uint8_t code) {
  if (code == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return code == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{code} << 23);
}

constexpr float e2m1_to_float(uint8_t nibble) {
  constexpr std::array<float, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (nibble & 8) != 0 ? -kMagnitudes[nibble & 7] : kMagnitudes[nibble & 7];
}

// SplitMix64: element `index` of the random stream `seed`. Any element can be drawn without the earlier ones.
constexpr uint64_t random_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace dunlin
