#include "backend/cpu/packed_matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/numbers.h"

namespace dunlin::cpu {
namespace {

// Moves kDepthMultiple inputs of one output into a tile, and tells whether they are all finite.
struct Piece {
  const uint8_t* codes;
  const uint8_t* scales;
  uint8_t* packed_codes;  // of the tile's first output, at this depth
  uint8_t* packed_scales;
  size_t output;
};

template <class T>
T load(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// A BF16 infinity or NaN needs no check, as it reaches the product unchanged.
bool pack_bf16(const Piece& piece, TileLayout layout) {
  uint8_t* target = piece.packed_codes + layout.output_offset(Encoding::kBf16, piece.output);
  for (size_t input = 0; input < kDepthMultiple; input += 2) {
    std::memcpy(target + layout.input_offset(Encoding::kBf16, input), piece.codes + 2 * input, 4);
  }
  return true;
}

bool pack_mxfp8(const Piece& piece, TileLayout layout) {
  // Between these, every E4M3 value times the scale is a normal float. Below, the block is under 2^-108 and stays zero.
  constexpr uint8_t kLowestScale = 10;
  constexpr uint8_t kHighestScale = 246;
  const uint8_t scale = *piece.scales;
  if (scale > kHighestScale) return false;

  uint64_t carries = 0;  // only the NaN code carries into the sign bit
  for (size_t i = 0; i < kDepthMultiple; i += 8) {
    carries |= (load<uint64_t>(piece.codes + i) & 0x7F7F7F7F7F7F7F7F) + 0x0101010101010101;
  }
  piece.packed_scales[piece.output] = scale;
  uint8_t* target = piece.packed_codes + layout.output_offset(Encoding::kMxfp8, piece.output);
  for (size_t input = 0; scale >= kLowestScale && input < kDepthMultiple; input += 4) {
    const auto four = load<std::array<uint8_t, 4>>(piece.codes + input);
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) target[layout.input_offset(Encoding::kMxfp8, input + i)] = four[i];
  }
  return (carries & 0x8080808080808080) == 0;
}

// Of eight E2M1 codes, puts the even ones in the low half and the odd ones in the high half, and moves each sign to
// twelve bits above its place: bit 15 of a half, once the magnitude has been rotated to bit 0.
uint32_t arrange_for_pairs(uint32_t codes) {
  uint32_t swap = (codes ^ (codes >> 4)) & 0x00F000F0;
  codes ^= swap ^ (swap << 4);
  swap = (codes ^ (codes >> 8)) & 0x0000FF00;
  codes ^= swap ^ (swap << 8);
  return (codes & 0x77777777) | std::rotl(codes & 0x88888888, 12);
}

// A packed scale is positive: its sign, or its being zero, goes into the codes.
bool pack_nvfp4(const Piece& piece, TileLayout layout) {
  const size_t width = layout.width;
  for (size_t half = 0; half < 2; ++half) {
    const float scale = e4m3_to_float(piece.scales[half]);
    if (std::isnan(scale)) return false;
    if (scale == 0) continue;
    piece.packed_scales[half * width + piece.output] =
        kLargestNvfp4Scale - (std::bit_cast<uint32_t>(std::abs(scale)) >> 20);
    for (size_t chunk = 2 * half; chunk < 2 * half + 2; ++chunk) {
      uint32_t codes = load<uint32_t>(piece.codes + 4 * chunk) ^ (scale < 0 ? 0x88888888 : 0);
      if (layout.paired) codes = arrange_for_pairs(codes);
      std::memcpy(piece.packed_codes + 4 * (chunk * width + piece.output), &codes, 4);
    }
  }
  return true;
}

// Goes block by block, so that the scattered writes stay in the first-level cache. The target starts out zeroed.
template <Encoding E, bool (*Pack)(const Piece&, TileLayout)>
bool pack_tile(const MatrixView& rows, TileLayout layout, uint8_t* codes, uint8_t* scales) {
  const size_t piece_codes = code_bytes_per_row(rows.format, kDepthMultiple);
  const size_t piece_scales = scale_bytes_per_row(rows.format, kDepthMultiple);
  const size_t pieces = rows.cols / kDepthMultiple;
  constexpr size_t kPiecesPerBlock = kBlockDepth / kDepthMultiple;
  bool finite = true;
  for (size_t first = 0; first < pieces; first += kPiecesPerBlock) {
    for (size_t output = 0; output < static_cast<size_t>(rows.rows); ++output) {
      for (size_t i = first; i < std::min(pieces, first + kPiecesPerBlock); ++i) {
        const size_t source = output * pieces + i;
        __builtin_prefetch(rows.codes + (source + kPiecesPerBlock) * piece_codes, 0, 2);
        finite &= Pack({rows.codes + source * piece_codes, rows.scales + source * piece_scales,
                        codes + layout.code_bytes(E, i * kDepthMultiple),
                        scales + layout.scale_bytes(E, i * kDepthMultiple), output},
                       layout);
      }
    }
  }
  return finite;
}

struct Packer {
  Encoding encoding;
  bool (*pack_tile)(const MatrixView& rows, TileLayout layout, uint8_t* codes, uint8_t* scales);
};

// By WeightFormat.
constexpr std::array kPackers{Packer{Encoding::kBf16, pack_tile<Encoding::kBf16, pack_bf16>},
                              Packer{Encoding::kMxfp8, pack_tile<Encoding::kMxfp8, pack_mxfp8>},
                              Packer{Encoding::kNvfp4, pack_tile<Encoding::kNvfp4, pack_nvfp4>}};

}  // namespace

PackedMatrix::PackedMatrix(std::span<const MatrixView> parts, const TileLayout& layout, host::Arena& arena,
                           host::ThreadPool& pool)
    : depth(parts.front().cols) {
  for (const MatrixView& part : parts) {
    const Packer& packer = kPackers[static_cast<size_t>(part.format)];
    const int count = divide_up(part.rows, layout.width);
    const size_t code_bytes = layout.code_bytes(packer.encoding, depth);
    const size_t scale_bytes = layout.scale_bytes(packer.encoding, depth);
    uint8_t* all_codes = arena.allocate(count * code_bytes);
    uint8_t* all_scales = arena.allocate(count * scale_bytes);
    const size_t first_tile = tiles.size();
    tiles.resize(first_tile + count);
    pool.run(count, [&](int tile, int) {
      const int first = tile * layout.width;
      uint8_t* codes = all_codes + tile * code_bytes;
      uint8_t* scales = all_scales + tile * scale_bytes;
      const bool finite =
          packer.pack_tile(part.slice_rows(first, std::min(layout.width, part.rows - first)), layout, codes, scales);
      tiles[first_tile + tile] = {packer.encoding, codes, scales, finite ? part.global_scale : NAN};
    });
  }
}

}  // namespace dunlin::cpu
