#pragma once

#include <array>
#include <cmath>
#include <span>

namespace dunlin::host {

constexpr int kMaxHeadDim = 128;

// The turn of each channel pair at one position. The angle is a float32 product, as in transformers and in training:
// at a million tokens that differs from the exact angle by up to 0.03 radians.
struct Rotation {
  Rotation(std::span<const float> frequencies, int position) : pairs(static_cast<int>(frequencies.size())) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(position) * frequencies[i];
      cosines[i] = std::cos(angle);
      sines[i] = std::sin(angle);
    }
  }

  int pairs;
  std::array<float, kMaxHeadDim / 2> cosines{};
  std::array<float, kMaxHeadDim / 2> sines{};
};

}  // namespace dunlin::host
