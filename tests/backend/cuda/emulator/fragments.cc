#include "backend/cuda/emulator/fragments.h"

#include "backend/cuda/hardware/arithmetic.cuh"

namespace dunlin::cuda::emulator {
namespace {

constexpr int kDepth = 16;

// The numbers of a tile, by k and then by line.
template <size_t kLines>
using Widened = std::array<std::array<float, kLines>, kDepth>;

template <size_t kLines>
[[gnu::always_inline]] inline Widened<kLines> widen(Half type, const std::array<Line, kLines>& tile) {
  Widened<kLines> values;
  const auto widen_with = [&](auto to_float) {
    for (size_t pair = 0; pair < kDepth / 2; ++pair) {
      for (size_t line = 0; line < kLines; ++line) {
        values[2 * pair][line] = to_float(tile[line][pair] & 0xFFFF);
        values[2 * pair + 1][line] = to_float(tile[line][pair] >> 16);
      }
    }
  };
  if (type == Half::kBf16) {
    widen_with([](uint32_t bits) { return float_of(bits << 16); });
  } else {
    widen_with([](uint32_t bits) { return f16_to_float(bits); });
  }
  return values;
}

}  // namespace

#ifdef __x86_64__
[[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#endif
void multiply_tiles(Half type, const LeftTile& a, const RightTile* b, int count, bool add,
                    const std::array<Sums*, kWarpSize>& c) {
  using Column = float __attribute__((vector_size(16 * sizeof(float))));
  const auto left = widen(type, a);
  for (int tile = 0; tile < count; ++tile) {
    const auto right = widen(type, b[tile]);
    Column products[8] = {};
    for (int k = 0; k < kDepth; ++k) {
      Column column;
      std::memcpy(&column, left[k].data(), sizeof(column));
      for (int n = 0; n < 8; ++n) products[n] += column * right[k][n];
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      Sums& sums = c[lane][tile];
      for (int i = 0; i < 4; ++i) sums[i] = (add ? sums[i] : 0) + products[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
    }
  }
}

}  // namespace dunlin::cuda::emulator
