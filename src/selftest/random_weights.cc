#include "selftest/random_weights.h"

namespace dunlin::suite {

Weights::Weights(WeightFormat format, int rows, int cols)
    : codes(rows * code_bytes_per_row(format, cols)),
      scales(rows * scale_bytes_per_row(format, cols)),
      view{format, rows, cols, codes.data(), scales.data()} {}

void Weights::decode() {
  values.resize(size_t{1} * view.rows * view.cols);
  for (int row = 0; row < view.rows; ++row)
    view.decode_row(row, std::span(values).subspan(size_t{1} * row * view.cols));
}

std::vector<double> Weights::times(const float* in, bool magnitudes) const {
  std::vector<double> sums(view.rows);
  const float* weight = values.data();
  for (double& sum : sums) {
    for (int k = 0; k < view.cols; ++k, ++weight) sum += magnitudes ? std::abs(*weight * in[k]) : *weight * in[k];
  }
  return sums;
}

Weights random_weights(Random& random, WeightFormat format, int rows, int cols) {
  Weights weights(format, rows, cols);
  for (size_t i = 0; i < weights.codes.size(); ++i) {
    uint8_t& code = weights.codes[i];
    code = random.between(0, 255);
    if (format == WeightFormat::kBf16 && i % 2 == 1) code = (code & 0x80) | random.between(0x3D, 0x3E);
    if (format == WeightFormat::kMxfp8 && (code & 0x7F) == 0x7F) code = 0;
  }
  for (uint8_t& scale : weights.scales) {
    scale = format == WeightFormat::kMxfp8 ? random.between(117, 119) : random.between(0x30, 0x40);
  }
  if (format == WeightFormat::kNvfp4) weights.view.global_scale = 0.001F * static_cast<float>(random.between(50, 120));
  weights.decode();
  return weights;
}

}  // namespace dunlin::suite
