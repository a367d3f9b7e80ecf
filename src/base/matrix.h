#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace dunlin {

enum class WeightFormat {
  kBf16,
  kMxfp8,  // E4M3 codes, and an E8M0 scale for each 32 columns
  kNvfp4,  // E2M1 codes (even column in the low nibble), an E4M3 scale for each 16 columns, and a global scale
};

// Every matrix has a multiple of this many columns.
constexpr int kColumnMultiple = 32;

std::string_view name_of(WeightFormat format);
size_t code_bytes_per_row(WeightFormat format, int cols);
size_t scale_bytes_per_row(WeightFormat format, int cols);

// A weight matrix [rows = outputs, cols = inputs] as checkpoints store it: row-major, dense and possibly unaligned.
// It owns nothing.
struct MatrixView {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int cols = 0;
  const uint8_t* codes = nullptr;
  const uint8_t* scales = nullptr;
  float global_scale = 1;  // always a multiplier
  float input_scale = 1;   // the global scale for its inputs, where those are quantised to NVFP4 too

  const uint8_t* row_codes(size_t row) const { return codes + row * code_bytes_per_row(format, cols); }
  const uint8_t* row_scales(size_t row) const { return scales + row * scale_bytes_per_row(format, cols); }
  MatrixView slice_rows(int first, int count) const;
  void decode_row(int row, std::span<float> values) const;
};

}  // namespace dunlin
