#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/matrix.h"
#include "base/numbers.h"

// The one layout of weights on a GPU. A matrix is a list of panels of 64 rows, and a panel a run of tiles of 64
// columns, padded with zeros. weight_tile.cuh has the order inside a tile.
namespace dunlin::cuda {

constexpr int kPanelRows = 64;
constexpr int kTileCols = 64;
constexpr int kMaxParts = 5;
// A float32 is the exact sum of this many BF16 numbers.
constexpr int kRouterTerms = 3;

constexpr int tile_bytes(WeightFormat format) {
  constexpr int kWeights = kPanelRows * kTileCols;
  if (format == WeightFormat::kBf16) return 2 * kWeights;
  return format == WeightFormat::kMxfp8 ? kWeights + kWeights / 32 : kWeights / 2 + kWeights / 16;
}

// A panel's tiles are followed by a float32 factor for each row, which multiplies that row's sums.
constexpr int kFactorBytes = kPanelRows * sizeof(float);

constexpr size_t factor_offset(WeightFormat format, int cols) {
  return size_t{1} * divide_up(cols, kTileCols) * tile_bytes(format);
}

constexpr size_t panel_bytes(WeightFormat format, int cols) { return factor_offset(format, cols) + kFactorBytes; }

constexpr size_t packed_bytes(WeightFormat format, int rows, int cols) {
  return divide_up(rows, kPanelRows) * panel_bytes(format, cols);
}

// Panels of one format.
struct alignas(16) PackedPart {
  const uint8_t* panels = nullptr;
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
};

// Each part is one allocation of packed_bytes().
struct PackedMatrix {
  std::array<PackedPart, kMaxParts> parts{};
  int rows = 0;
  int cols = 0;
  float input_scale = 1;  // as in MatrixView; the largest of the parts'
};

struct PackedMlp {
  PackedPart gate, up, down;
  float input_scale = 1;   // the larger of gate's and up's
  float hidden_scale = 1;  // down's
};

}  // namespace dunlin::cuda
