#include "backend/cuda/hardware/arithmetic.cuh"

namespace dunlin::cuda {
namespace {

constexpr uint16_t kNan = 0x7FFF;  // what the chips give, in both 16-bit formats

uint32_t pair_of(uint16_t first, uint16_t second) { return first | uint32_t{second} << 16; }

uint16_t to_bf16(float value) { return std::isnan(value) ? kNan : float_to_bf16(value); }

uint16_t to_f16(float value) {
  if (std::isnan(value)) return kNan;
  const float magnitude = std::min(std::abs(value), 0x1p16F);
  const uint32_t bits = bits_of(magnitude);
  // Adding 0.5 leaves the count of 2^-24 steps in the lowest bits.
  const uint32_t code = magnitude < 0x1p-14F ? bits_of(magnitude + 0.5F) & 0x7FF
                                             : ((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112 << 10);
  return code | (bits_of(value) >> 16 & 0x8000);
}

// In double, the product is exact and never subnormal.
uint16_t bf16_product(uint16_t a, uint16_t b) {
  const auto widen = [](uint16_t bits) -> double {
    if ((bits & 0x7F80) != 0) return bf16_to_float(bits);
    return (bits & 0x7F) * ((bits & 0x8000) != 0 ? -0x1p-133 : 0x1p-133);
  };
  const double product = widen(a) * widen(b);
  if (!(std::abs(product) < 0x1p-126)) return to_bf16(static_cast<float>(product));
  return static_cast<uint16_t>(std::nearbyint(std::abs(product) * 0x1p133)) | (std::signbit(product) ? 0x8000 : 0);
}

float flushed(float value) { return std::abs(value) < 0x1p-126F ? std::copysign(0.0F, value) : value; }

// The chips' approximations are not rounded correctly, except at powers of two, so nothing may count on the last bit.
float approximated(double exact) {
  const uint32_t bits = bits_of(static_cast<float>(exact));
  return float_of((bits & 0x7FFFFF) == 0 ? bits : bits ^ (bits >> 1 & 1));
}

}  // namespace

float inverse_sqrt(float value) { return approximated(1 / std::sqrt(double{value})); }
float fast_exp2(float value) { return value < -126 ? 0 : approximated(std::exp2(value)); }
float fast_inverse(float value) { return flushed(approximated(1.0 / flushed(value))); }

uint32_t bf16_pair(float first, float second) { return pair_of(to_bf16(first), to_bf16(second)); }
uint32_t f16_pair(float first, float second) { return pair_of(to_f16(first), to_f16(second)); }

uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  return pair_of(bf16_product(a, b), bf16_product(a >> 16, b >> 16));
}

uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  return f16_pair(f16_to_float(a) * f16_to_float(b), f16_to_float(a >> 16) * f16_to_float(b >> 16));
}

uint16_t e4m3_pair(float first, float second) { return float_to_e4m3(first) | float_to_e4m3(second) << 8; }

uint32_t e4m3_to_f16_pair(uint16_t codes) {
  const auto widen = [](uint8_t code) {
    if ((code & 0x7F) == 0x7F && architecture() < 89) return code == 0xFF ? -480.0F : 480.0F;
    return e4m3_to_float(code);
  };
  return f16_pair(widen(codes), widen(codes >> 8));
}

}  // namespace dunlin::cuda
