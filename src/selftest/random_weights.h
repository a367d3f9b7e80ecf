#pragma once

#include <array>
#include <vector>

#include "selftest/suite.h"

namespace dunlin::suite {

constexpr std::array kFormats{WeightFormat::kBf16, WeightFormat::kMxfp8, WeightFormat::kNvfp4};

struct Weights {
  Weights(WeightFormat format, int rows, int cols);

  // Sets `values` from the codes and scales.
  void decode();

  // For each output, the sum of weight * input, or of their magnitudes.
  std::vector<double> times(const float* in, bool magnitudes) const;

  std::vector<uint8_t> codes, scales;
  MatrixView view;
  std::vector<float> values;
};

// Of about 0.25 in size, with scales that differ from block to block.
Weights random_weights(Random& random, WeightFormat format, int rows, int cols);

}  // namespace dunlin::suite
