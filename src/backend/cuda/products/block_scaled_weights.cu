#include "backend/cuda/products/block_scaled_jobs.h"
#include "backend/cuda/products/weight_tile.cuh"
#include "backend/cuda/warp.cuh"

// The inverse of packing. A thread gathers eight bytes from each of the four lanes that share two rows of a strip,
// which gives it 16 neighbouring bytes of both rows: a piece.
namespace dunlin::cuda {
namespace {

// A block writes whole tiles of scales, with a warp for each strip.
constexpr int kThreads = kScaleTileRows / kStripRows * kWarpSize;
constexpr int kBlockCols = 512;

template <WeightFormat kFormat>
constexpr int kPieceCols = kFormat == WeightFormat::kMxfp8 ? 16 : 32;

struct Piece {
  std::array<uint4, 2> codes{};
  std::array<uint32_t, 2> scales{};  // a byte for each block
};

using LaneWords = std::array<uint2, 4>;

// One half of each lane's chunk.
DUNLIN_DEVICE LaneWords load_words(const uint8_t* first_chunk, int half) {
  const uint2* words = reinterpret_cast<const uint2*>(first_chunk) + half;
  return {words[0], words[2], words[4], words[6]};
}

// `factors` are the two rows' own, from which their largest scales return.
DUNLIN_DEVICE Piece mxfp8_piece(const uint8_t* tile, int strip, int lane, int col, float2 factors) {
  constexpr WeightFormat kFormat = WeightFormat::kMxfp8;
  const LaneWords words = load_words(tile + code_offset(kFormat, strip, col / 32, lane), col / 16 % 2);
  const uint32_t scales = Mxfp8Word::scales(
      scales_of_block(*reinterpret_cast<const uint32_t*>(tile + scale_offset(kFormat, strip, lane)), col / 32));
  Piece piece;
  DUNLIN_UNROLL
  for (int row = 0; row < 2; ++row) {
    const auto odd_bytes = [&](uint32_t word) {
      const uint32_t pair = row == 0 ? Mxfp8Word::first(word) : Mxfp8Word::second(word);
      return (pair & 0x80008000) | (pair << 4 & 0x7F007F00);
    };
    const auto four = [&](uint32_t left, uint32_t right) {
      return pick_bytes(odd_bytes(left), odd_bytes(right), 0x7531);
    };
    piece.codes[row] = {four(words[0].x, words[1].x), four(words[2].x, words[3].x), four(words[0].y, words[1].y),
                        four(words[2].y, words[3].y)};
    const uint32_t largest = bits_of((row == 0 ? factors.x : factors.y) / Mxfp8Word::row_factor(127)) >> 23 & 0xFF;
    piece.scales[row] = largest == 0xFF ? largest : ((scales >> (16 * row + 7) & 0xFF) + largest - 254) & 0xFF;
  }
  return piece;
}

// The lane's byte of the first row's first eight columns, then of its second eight, then the same of the second row.
DUNLIN_DEVICE uint32_t nvfp4_bytes(uint32_t word) {
  const Fragment pairs = Nvfp4Word::unpack(word);
  uint32_t nibbles = 0;
  DUNLIN_UNROLL
  for (int i = 0; i < 4; ++i) nibbles |= ((pairs[i] >> 12 & 0x00080008) | (pairs[i] >> 6 & 0x00070007)) << 4 * i;
  const uint32_t exchanged = (nibbles ^ nibbles >> 12) & 0xF0F0;
  return nibbles ^ exchanged ^ exchanged << 12;
}

DUNLIN_DEVICE Fragment transposed_bytes(const Fragment& words) {
  const Fragment mixed{pick_bytes(words[0], words[1], 0x5140), pick_bytes(words[2], words[3], 0x5140),
                       pick_bytes(words[0], words[1], 0x7362), pick_bytes(words[2], words[3], 0x7362)};
  return {pick_bytes(mixed[0], mixed[1], 0x5410), pick_bytes(mixed[0], mixed[1], 0x7632),
          pick_bytes(mixed[2], mixed[3], 0x5410), pick_bytes(mixed[2], mixed[3], 0x7632)};
}

DUNLIN_DEVICE Piece nvfp4_piece(const uint8_t* tile, int strip, int lane, int col) {
  constexpr WeightFormat kFormat = WeightFormat::kNvfp4;
  const LaneWords words = load_words(tile + code_offset(kFormat, strip, 0, lane), col / 32);
  const uint32_t scales = reinterpret_cast<const uint32_t*>(tile + scale_offset(kFormat, strip, lane))[col / 32];
  const Fragment left = transposed_bytes(
      {nvfp4_bytes(words[0].x), nvfp4_bytes(words[1].x), nvfp4_bytes(words[2].x), nvfp4_bytes(words[3].x)});
  const Fragment right = transposed_bytes(
      {nvfp4_bytes(words[0].y), nvfp4_bytes(words[1].y), nvfp4_bytes(words[2].y), nvfp4_bytes(words[3].y)});
  Piece piece;
  DUNLIN_UNROLL
  for (int row = 0; row < 2; ++row) {
    const auto scale = [&](int block) {
      return bf16_to_float(Nvfp4Word::scales(scales_of_block(scales, block)) >> 16 * row) * 0x1p-118F;
    };
    const int word = 2 * row;
    piece.codes[row] = {left[word], left[word + 1], right[word], right[word + 1]};
    piece.scales[row] = e4m3_pair(scale(0), scale(1));
  }
  return piece;
}

DUNLIN_DEVICE const uint8_t* find_panel(const RewriteJob& job, int group, int panel) {
  const PackedMlp* mlp = job.experts != nullptr ? job.experts + group : nullptr;
  DUNLIN_NO_UNROLL
  for (int index = 0;; ++index) {
    const PackedPart part = mlp == nullptr ? job.parts[index] : job.down ? mlp->down : index == 0 ? mlp->gate : mlp->up;
    if (panel * kPanelRows < part.rows) return part.panels + panel * panel_bytes(part.format, job.cols);
    panel -= divide_up(part.rows, kPanelRows);
  }
}

template <WeightFormat kFormat>
DUNLIN_KERNEL(kThreads, 3)
rewrite_kernel(const RewriteJob job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int group = block_index().z;
  const int row = block_index().y * kScaleTileRows + thread_index() / 4 * 2;
  if (row >= job.product.sums.cols || job.product.span(group).count == 0) return;
  const uint8_t* panel = find_panel(job, group, (job.first_row + row) / kPanelRows);
  const float2 factors =
      reinterpret_cast<const float2*>(panel + factor_offset(kFormat, job.cols))[row % kPanelRows / 2];
  const int strip = row % kPanelRows / kStripRows;
  const int lane = lane_index() / 4 * 4;
  const ScaledRows out{kFormat, job.product.weights.depth, job.product.weights.codes, job.product.weights.scales};
  const int out_row = job.product.first_weight_row(group) + row;

  // All loads come before the stores, which the compiler would not let them pass.
  constexpr int kPieces = kBlockCols / (4 * kPieceCols<kFormat>);
  constexpr int kTogether = 2;
  DUNLIN_NO_UNROLL
  for (int first = 0; first < kPieces; first += kTogether) {
    const auto col_of = [&](int i) {
      return block_index().x * kBlockCols + ((first + i) * 4 + lane_index() % 4) * kPieceCols<kFormat>;
    };
    std::array<Piece, kTogether> pieces;
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const int col = std::min(col_of(i), job.cols - kPieceCols<kFormat>);
      const uint8_t* tile = panel + size_t{1} * (col / kTileCols) * tile_bytes(kFormat);
      pieces[i] = kFormat == WeightFormat::kMxfp8 ? mxfp8_piece(tile, strip, lane, col % kTileCols, factors)
                                                  : nvfp4_piece(tile, strip, lane, col % kTileCols);
    }
    DUNLIN_UNROLL
    for (int i = 0; i < 2 * kTogether; ++i) {
      const int col = col_of(i / 2);
      if (col >= out.depth) return;
      const Piece& piece = pieces[i / 2];
      *reinterpret_cast<uint4*>(out.codes + out.code_index(out_row + i % 2, col)) =
          col < job.cols ? piece.codes[i % 2] : uint4{0, 0, 0, 0};
      uint8_t* scale = out.scales + out.scale_index(out_row + i % 2, col);
      if (kFormat == WeightFormat::kNvfp4) {
        *reinterpret_cast<uint16_t*>(scale) = piece.scales[i % 2];
      } else if (col % block_cols(kFormat) == 0) {
        *scale = piece.scales[i % 2];
      }
    }
  }
}

}  // namespace

void rewrite_weights(Stream& stream, const RewriteJob& job) {
  const GroupedProduct& product = job.product;
  const Grid blocks{divide_up(product.weights.depth, kBlockCols), divide_up(product.sums.cols, kScaleTileRows),
                    product.groups};
  launch(stream,
         product.weights.format == WeightFormat::kMxfp8 ? rewrite_kernel<WeightFormat::kMxfp8>
                                                        : rewrite_kernel<WeightFormat::kNvfp4>,
         {blocks, kThreads}, job);
}

}  // namespace dunlin::cuda
