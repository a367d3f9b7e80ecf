#include <memory>

#include "backend/cuda/probes/probe_test.h"
#include "base/numbers.h"

namespace dunlin::cuda::probes {
namespace {

// An IEEE 754 format of 16 bits, straight from its definition.
struct Format {
  double value(uint32_t bits) const {
    const int fraction = static_cast<int>(bits & ((1 << fraction_bits) - 1));
    const int exponent = static_cast<int>(bits & 0x7FFF) >> fraction_bits;
    const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
    const double finite = std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
    return (exponent <= 2 * bias ? finite : fraction == 0 ? INFINITY : NAN) * ((bits & 0x8000) != 0 ? -1 : 1);
  }

  double rounded(double exact) const {
    if (!std::isfinite(exact) || exact == 0) return exact;
    const double step = std::ldexp(1, std::max(std::ilogb(exact), 1 - bias) - fraction_bits);
    const double nearest = std::nearbyint(exact / step) * step;
    return std::abs(nearest) < std::ldexp(2, bias) ? nearest : nearest * INFINITY;
  }

  int fraction_bits, bias;
};

constexpr Format kBf16{7, 127};
constexpr Format kF16{10, 15};

bool same(double a, double b) { return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b); }

bool rounds(const Format& format, uint32_t pair, double first, double second) {
  return same(format.value(pair), format.rounded(first)) && same(format.value(pair >> 16), format.rounded(second));
}

bool multiplies(const Format& format, uint32_t product, uint32_t u, uint32_t v) {
  return rounds(format, product, format.value(u) * format.value(v), format.value(u >> 16) * format.value(v >> 16));
}

// Within two units in the last place, where the result is clearly normal or clearly not.
bool approximates(float actual, double exact) {
  if (std::abs(exact) < 0x1p-127) return actual == 0;
  if (std::abs(exact) < 0x1p-125 || (std::abs(exact) > 0x1p125 && std::isfinite(exact))) return true;
  return same(actual, exact) || std::abs(actual - exact) <= std::ldexp(2, std::ilogb(exact) - 23);
}

using Arithmetics = ProbeTest;

TEST_F(Arithmetics, FollowTheFormats) {
  const auto cases = std::make_unique<ArithmeticCases>();
  for (uint32_t i = 0; i < cases->size(); ++i) {
    const auto random = [i](int stream) { return static_cast<uint32_t>(random_bits(stream, i)); };
    // Every exponent. The second number is often a tie of one format or another.
    (*cases)[i] = {std::bit_cast<float>(i << 16 | random(1) >> 16),
                   std::bit_cast<float>(i << 16 | random(2) >> 28 << 12), i | random(3) << 16, random(4)};
  }
  run_arithmetic(*cases);
  for (const Arithmetic& got : *cases) {
    const auto where = [&] {
      return testing::Message() << got.x << ' ' << got.y << std::hex << ' ' << got.u << ' ' << got.v;
    };
    ASSERT_TRUE(rounds(kBf16, got.bf16_pair, got.x, got.y)) << where();
    ASSERT_TRUE(rounds(kF16, got.f16_pair, got.x, got.y)) << where();
    ASSERT_EQ(got.e4m3_pair, float_to_e4m3(got.x) | float_to_e4m3(got.y) << 8) << where();
    ASSERT_TRUE(approximates(got.exp2, std::exp2(double{got.x}))) << where();
    ASSERT_TRUE(approximates(got.inverse, 1.0 / got.x)) << where();
    ASSERT_TRUE(multiplies(kBf16, got.bf16_products, got.u, got.v)) << where();
    ASSERT_TRUE(multiplies(kF16, got.f16_products, got.u, got.v)) << where();
    ASSERT_TRUE(same(got.widened_f16, kF16.value(got.u))) << where();
    ASSERT_EQ(got.both_high, (got.u >> 16) * 0x10001) << where();
    for (int half = 0; half < 2; ++half) {
      const float exact = e4m3_to_float(got.u >> 8 * half);
      ASSERT_TRUE(std::isnan(exact) || same(kF16.value(got.widened_e4m3 >> 16 * half), exact)) << where();
    }
    const auto bytes = std::bit_cast<std::array<uint8_t, 8>>(std::array{got.u, got.v});
    for (int i = 0; i < 4; ++i) {
      ASSERT_EQ(got.picked >> 8 * i & 0xFF, bytes[std::bit_cast<uint32_t>(got.x) >> 4 * i & 7]) << where();
    }
  }
}

}  // namespace
}  // namespace dunlin::cuda::probes
