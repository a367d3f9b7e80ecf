#include "base/matrix.h"

#include <array>

#include "base/numbers.h"

namespace dunlin {

std::string_view name_of(WeightFormat format) {
  constexpr std::array kNames{"BF16", "MXFP8", "NVFP4"};
  return kNames.at(static_cast<size_t>(format));
}

size_t code_bytes_per_row(WeightFormat format, int cols) {
  constexpr std::array<size_t, 3> kBits{16, 8, 4};
  return cols * kBits[static_cast<size_t>(format)] / 8;
}

size_t scale_bytes_per_row(WeightFormat format, int cols) {
  if (format == WeightFormat::kBf16) return 0;
  return cols / (format == WeightFormat::kMxfp8 ? 32 : 16);
}

MatrixView MatrixView::slice_rows(int first, int count) const {
  return {format, count, cols, row_codes(first), row_scales(first), global_scale, input_scale};
}

void MatrixView::decode_row(int row, std::span<float> values) const {
  const uint8_t* code = row_codes(row);
  const uint8_t* scale = row_scales(row);
  const auto count = static_cast<size_t>(cols);
  switch (format) {
    case WeightFormat::kBf16:
      for (size_t k = 0; k < count; ++k) values[k] = bf16_to_float(code[2 * k] | code[2 * k + 1] << 8);
      break;
    case WeightFormat::kMxfp8:
      for (size_t k = 0; k < count; ++k) values[k] = e4m3_to_float(code[k]) * e8m0_to_float(scale[k / 32]);
      break;
    case WeightFormat::kNvfp4:
      for (size_t k = 0; k < count; ++k) {
        values[k] = e2m1_to_float(code[k / 2] >> (k % 2 * 4)) * e4m3_to_float(scale[k / 16]) * global_scale;
      }
      break;
  }
}

}  // namespace dunlin
