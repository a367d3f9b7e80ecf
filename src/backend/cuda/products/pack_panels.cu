#include "backend/cuda/products/pack_panels.h"

#include "backend/cuda/products/weight_tile.cuh"
#include "backend/cuda/warp.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kTilesAtOnce = 4;
constexpr int kThreads = kTilesAtOnce * kStrips * kWarpSize;
constexpr int kNanScale = 255;

struct PackArguments {
  MatrixView source;
  uint8_t* panels;
};

// A lane's two rows. Past the matrix every code and scale is zero.
struct LaneSource {
  const MatrixView& matrix;
  int first_row;

  template <class T>
  DUNLIN_DEVICE uint32_t read(const uint8_t* array, int cols_per_entry, int row, int col) const {
    if (first_row + row >= matrix.rows || col >= matrix.cols) return 0;
    return reinterpret_cast<const T*>(array)[(size_t{1} * (first_row + row) * matrix.cols + col) / cols_per_entry];
  }

  // The two codes behind a word of the fragment that starts at `col`.
  template <class T>
  DUNLIN_DEVICE uint32_t codes(int col, int word) const {
    return read<T>(matrix.codes, 2, word % 2, col + word / 2 * 8 + lane_index() % 4 * 2);
  }

  DUNLIN_DEVICE uint32_t scale(int block_cols, int row, int col) const {
    return read<uint8_t>(matrix.scales, block_cols, row, col);
  }
};

DUNLIN_DEVICE void store_chunk(uint8_t* tile, WeightFormat format, int strip, int chunk, const Fragment& words) {
  *reinterpret_cast<uint4*>(tile + code_offset(format, strip, chunk, lane_index())) = {words[0], words[1], words[2],
                                                                                       words[3]};
}

DUNLIN_DEVICE void pack_bf16(const LaneSource& source, int col, int strip, uint8_t* tile) {
  for (int step = 0; step < kTileSteps; ++step) {
    Fragment words;
    DUNLIN_UNROLL
    for (int word = 0; word < 4; ++word) words[word] = source.codes<uint32_t>(col + 16 * step, word);
    store_chunk(tile, WeightFormat::kBf16, strip, step, words);
  }
}

// `largest` is the largest scale of each row of the strip. Returns a bit for each of the lane's rows with a NaN code.
DUNLIN_DEVICE int pack_mxfp8(const LaneSource& source, int col, int strip, const int* largest, uint8_t* tile) {
  int nan_rows = 0;
  const auto pair = [&](int first_col, int word) {
    const uint32_t codes = source.codes<uint16_t>(first_col, word);
    if ((codes & 0x7F) == 0x7F || (codes & 0x7F00) == 0x7F00) nan_rows |= 1 << word % 2;
    return Mxfp8Word::place(codes & 0xFF) | Mxfp8Word::place(codes >> 8) << 16;
  };
  const auto scales = [&](int first_col) {
    const auto bits = [&](int row) {
      return Mxfp8Word::scale_bits(source.scale(32, row, first_col), largest[row]) & 0x7F80;
    };
    return bits(0) | bits(1) << 16;
  };
  for (int chunk = 0; chunk < 2; ++chunk) {
    Fragment words;
    DUNLIN_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int first_col = col + 32 * chunk + word / 2 * 16;
      words[word] = Mxfp8Word::pack(pair(first_col, word % 2 * 2), pair(first_col, word % 2 * 2 + 1));
    }
    store_chunk(tile, WeightFormat::kMxfp8, strip, chunk, words);
  }
  if (lane_index() % 4 == 0) {
    *reinterpret_cast<uint32_t*>(tile + scale_offset(WeightFormat::kMxfp8, strip, lane_index())) =
        pack_scales(scales(col), scales(col + 32));
  }
  return nan_rows;
}

DUNLIN_DEVICE void pack_nvfp4(const LaneSource& source, int col, int strip, uint8_t* tile) {
  Fragment words;
  Fragment scales;
  DUNLIN_UNROLL
  for (int step = 0; step < kTileSteps; ++step) {
    const std::array row_scales{source.scale(16, 0, col + 16 * step), source.scale(16, 1, col + 16 * step)};
    Fragment pairs;
    DUNLIN_UNROLL
    for (int word = 0; word < 4; ++word) {
      const uint32_t scale = row_scales[word % 2];
      const uint32_t codes = source.codes<uint8_t>(col + 16 * step, word) ^ (scale >= 0x80 ? 0x88 : 0);
      pairs[word] = (scale & 0x7F) == 0 ? 0 : Nvfp4Word::place(codes & 0xF) | Nvfp4Word::place(codes >> 4) << 16;
    }
    words[step] = Nvfp4Word::pack(pairs);
    scales[step] = Nvfp4Word::scale_bits(row_scales[0]) | Nvfp4Word::scale_bits(row_scales[1]) << 16;
  }
  store_chunk(tile, WeightFormat::kNvfp4, strip, 0, words);
  if (lane_index() % 4 == 0) {
    *reinterpret_cast<uint2*>(tile + scale_offset(WeightFormat::kNvfp4, strip, lane_index())) = {
        pack_scales(scales[0], scales[1]), pack_scales(scales[2], scales[3])};
  }
}

struct RowFacts {
  std::array<int, kPanelRows> largest_scale, has_nan;
};

// A block packs one panel.
DUNLIN_KERNEL(kThreads, 1) pack_kernel(const PackArguments arguments) {
  wait_for_earlier_kernels();
  const MatrixView& matrix = arguments.source;
  const WeightFormat format = matrix.format;
  const int warp = warp_index();
  const int strip = warp % kStrips;
  const int row = strip * kStripRows + lane_index() / 4 * 2;
  const LaneSource source{matrix, block_index().x * kPanelRows + row};
  RowFacts& facts = *shared_memory<RowFacts>();

  for (int own = warp; own < kPanelRows; own += kThreads / kWarpSize) {
    const LaneSource whole{matrix, block_index().x * kPanelRows + own};
    uint32_t largest = 0;
    for (int col = 32 * lane_index(); format == WeightFormat::kMxfp8 && col < matrix.cols; col += 32 * kWarpSize) {
      largest = std::max(largest, whole.scale(32, 0, col));
    }
    largest = warp_max(largest);
    if (lane_index() == 0) {
      facts.largest_scale[own] = largest;
      facts.has_nan[own] = 0;
    }
  }
  sync_block();

  uint8_t* panel = arguments.panels + block_index().x * panel_bytes(format, matrix.cols);
  for (int col = warp / kStrips * kTileCols; col < matrix.cols; col += kTilesAtOnce * kTileCols) {
    uint8_t* tile = panel + size_t{1} * (col / kTileCols) * tile_bytes(format);
    if (format == WeightFormat::kBf16) {
      pack_bf16(source, col, strip, tile);
    } else if (format == WeightFormat::kNvfp4) {
      pack_nvfp4(source, col, strip, tile);
    } else {
      const int nan_rows = pack_mxfp8(source, col, strip, &facts.largest_scale[row], tile);
      for (int own = 0; own < 2; ++own) {
        if ((nan_rows >> own & 1) != 0) atomic_or(&facts.has_nan[row + own], 1);
      }
    }
  }
  sync_block();

  if (const int own = thread_index(); own < kPanelRows) {
    float factor = format == WeightFormat::kNvfp4 ? Nvfp4Word::kRowFactor : 1;
    if (format == WeightFormat::kMxfp8) {
      factor = Mxfp8Word::row_factor(facts.has_nan[own] != 0 ? kNanScale : facts.largest_scale[own]);
    }
    reinterpret_cast<float*>(panel + factor_offset(format, matrix.cols))[own] = factor * matrix.global_scale;
  }
}

}  // namespace

void pack_panels(Stream& stream, const MatrixView& source, uint8_t* panels) {
  launch(stream, pack_kernel, {{divide_up(source.rows, kPanelRows)}, kThreads, sizeof(RowFacts)},
         PackArguments{source, panels});
}

}  // namespace dunlin::cuda
