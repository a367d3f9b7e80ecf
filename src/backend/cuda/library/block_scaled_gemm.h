#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"
#include "base/matrix.h"
#include "base/numbers.h"

// The one product that a library does: groups of tokens, each times its own matrix, on Blackwell's block-scaled tensor
// cores. Tests link a host stand-in for it.
namespace dunlin::cuda {

// Scales come in tiles of this many rows and blocks.
constexpr int kScaleTileRows = 128;
constexpr int kScaleTileBlocks = 4;
constexpr int kDepthMultiple = 128;
constexpr int kMostGroups = 32;

constexpr int block_cols(WeightFormat format) { return format == WeightFormat::kMxfp8 ? 32 : 16; }

// An operand in MXFP8 or NVFP4. Its codes are as in a checkpoint, but NVFP4's scales have no sign.
struct ScaledRows {
  WeightFormat format = WeightFormat::kMxfp8;
  int depth = 0;  // a multiple of kDepthMultiple
  uint8_t* codes = nullptr;
  uint8_t* scales = nullptr;

  constexpr size_t code_index(size_t row, int col) const {
    return (row * depth + col) >> (format == WeightFormat::kMxfp8 ? 0 : 1);
  }

  // Tiles run along the columns. Inside one, rows r, r + 32, r + 64 and r + 96 share 16 bytes.
  constexpr size_t scale_index(uint32_t row, uint32_t col) const {
    const uint32_t block = col / block_cols(format);
    const size_t tile_row = size_t{row / kScaleTileRows} * (depth / block_cols(format)) * kScaleTileRows;
    const uint32_t inside = row % 32 * 16 + row / 32 % 4 * kScaleTileBlocks + block % kScaleTileBlocks;
    const uint32_t tile = block / kScaleTileBlocks * (kScaleTileRows * kScaleTileBlocks);
    return tile_row + (tile + inside);
  }
};

// The tokens of one group, which may be none. Their scales start a tile.
struct TokenSpan {
  int first = 0;
  int count = 0;
  int first_scale_row = 0;
};

// sums[token][output] = tokens[token] . weights[output]. Each group's weights start a tile of scales. Whatever pads a
// tile of scales may be read, but reaches no sum.
struct GroupedProduct {
  ScaledRows tokens, weights;  // of one format and depth
  FloatRows sums;              // with a column for each output, and a multiple of four
  int groups = 1;
  const TokenSpan* spans = nullptr;  // on the device; null for one group of `rows`
  int rows = 0;

  constexpr TokenSpan span(int group) const { return spans != nullptr ? spans[group] : TokenSpan{0, rows, 0}; }
  constexpr int first_weight_row(int group) const { return group * round_up(sums.cols, int{kScaleTileRows}); }
};

// One group, as the library takes it.
struct GroupOperands {
  constexpr GroupOperands(const GroupedProduct& product, int group)
      : rows(product.span(group).count),
        token_codes(product.tokens.codes + product.tokens.code_index(product.span(group).first, 0)),
        token_scales(product.tokens.scales + product.tokens.scale_index(product.span(group).first_scale_row, 0)),
        weight_codes(product.weights.codes + product.weights.code_index(product.first_weight_row(group), 0)),
        weight_scales(product.weights.scales + product.weights.scale_index(product.first_weight_row(group), 0)),
        sums(product.sums.row(product.span(group).first)) {}

  int rows;
  const uint8_t *token_codes, *token_scales, *weight_codes, *weight_scales;
  float* sums;
};

struct LibraryPlace {
  int architecture = 0;
  int multiprocessors = 0;  // that it may use
  uint8_t* workspace = nullptr;

  // Each multiprocessor keeps a ring of descriptors there, and one share more describes the groups.
  static constexpr size_t kShareBytes = 16 << 10;
  constexpr size_t workspace_bytes() const { return (multiprocessors + 1) * kShareBytes; }
};

// Never waits for the device. Throws an Error if the library refuses.
void multiply_block_scaled(Stream& stream, const LibraryPlace& place, const GroupedProduct& product);

}  // namespace dunlin::cuda
