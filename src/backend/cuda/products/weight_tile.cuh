#pragma once

#include "backend/cuda/hardware/mma.cuh"
#include "backend/cuda/products/packed_matrix.h"
#include "backend/cuda/warp.cuh"

// The order inside a tile of weights, and how a lane turns its share into BF16 fragments, exactly.
//
// A tile is four strips of 16 rows, one for each warp of a warpgroup. Rows g and g + 8 of a fragment are rows 2g and
// 2g + 1 of the strip, so that a lane's sums are neighbours. Codes come first, as 16 bytes for each lane in turn; then
// the scales, for each g in turn. Bits are placed so that masks and shifts leave a code at the bottom of a BF16's
// exponent. That is its value times a tiny power of two, subnormals included, which the scale and row factor undo.
namespace dunlin::cuda {

constexpr int kStripRows = 16;
constexpr int kStrips = kPanelRows / kStripRows;
constexpr int kTileSteps = kTileCols / 16;

// A lane's share of a tile: a fragment for each 16 columns.
using TileFragments = std::array<Fragment, kTileSteps>;

constexpr int chunks_per_lane(WeightFormat format) {
  return format == WeightFormat::kBf16 ? 4 : format == WeightFormat::kMxfp8 ? 2 : 1;
}

constexpr int code_offset(WeightFormat format, int strip, int chunk, int lane) {
  return ((strip * chunks_per_lane(format) + chunk) * kWarpSize + lane) * 16;
}

constexpr int scale_offset(WeightFormat format, int strip, int lane) {
  return code_offset(format, kStrips, 0, 0) + (strip * 8 + lane / 4) * (format == WeightFormat::kMxfp8 ? 4 : 8);
}

// Two pairs of E4M3 codes in a word. Each reads as its value times 2^-120.
struct Mxfp8Word {
  static constexpr uint32_t kPair = 0x87F087F0;

  static DUNLIN_DEVICE uint32_t place(uint32_t code) { return (code & 0x80) << 8 | (code & 0x7F) << 4; }
  static DUNLIN_DEVICE uint32_t pack(uint32_t first, uint32_t second) {
    return first | (second & 0x80F080F0) >> 4 | (second & 0x07000700) << 4;
  }
  static DUNLIN_DEVICE uint32_t first(uint32_t word) { return word & kPair; }
  static DUNLIN_DEVICE uint32_t second(uint32_t word) { return (word << 4 & 0x80F080F0) | (word >> 4 & 0x07000700); }

  // A scale is a BF16 exponent, shifted so that the largest of its row is 2^127.
  static DUNLIN_DEVICE uint32_t scale_bits(int scale, int row_largest) { return (scale - row_largest + 254) << 7; }
  static DUNLIN_DEVICE float row_factor(int row_largest) { return e8m0_to_float(row_largest) * 0x1p-7F; }
  static DUNLIN_DEVICE uint32_t scales(uint32_t word) { return word & 0x7F807F80; }
};

// Four pairs of E2M1 codes in a word. Each reads as its value times 2^-126.
struct Nvfp4Word {
  static constexpr uint32_t kPair = 0x81C081C0;

  static DUNLIN_DEVICE uint32_t place(uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; }
  static DUNLIN_DEVICE uint32_t pack(const Fragment& pairs) {
    const uint32_t last = (pairs[3] & 0x80008000) >> 1 | (pairs[3] & 0x01800180) << 3 | (pairs[3] & 0x00400040) << 7;
    return pairs[0] | pairs[1] >> 3 | pairs[2] >> 6 | last;
  }
  static DUNLIN_DEVICE Fragment unpack(uint32_t word) {
    return {word & kPair, word << 3 & kPair, word << 6 & kPair,
            (word << 1 & 0x80008000) | (word >> 3 & 0x01800180) | (word >> 7 & 0x00400040)};
  }

  // A scale is the eight bits that vary in the BF16 of its magnitude times 2^118. Its sign moves into the codes, and
  // a scale of zero clears them.
  static DUNLIN_DEVICE uint32_t scale_bits(uint8_t scale) {
    return float_to_bf16(e4m3_to_float(scale & 0x7F) * 0x1p118F) & 0x0FF0;
  }
  static constexpr float kRowFactor = 0x1p8F;
  static DUNLIN_DEVICE uint32_t scales(uint32_t word) { return (word & 0x0FF00FF0) | 0x70007000; }
};

// A word holds the scales of a lane's two rows for two blocks; the second block's are turned by a byte.
DUNLIN_DEVICE uint32_t pack_scales(uint32_t first, uint32_t second) { return first | rotate_left(second, 24); }
DUNLIN_DEVICE uint32_t scales_of_block(uint32_t word, int block) { return block == 0 ? word : rotate_left(word, 8); }

DUNLIN_DEVICE Fragment scaled(const Fragment& codes, uint32_t scales) {
  return {multiply_bf16_pairs(codes[0], both_halves<0>(scales)), multiply_bf16_pairs(codes[1], both_halves<1>(scales)),
          multiply_bf16_pairs(codes[2], both_halves<0>(scales)), multiply_bf16_pairs(codes[3], both_halves<1>(scales))};
}

DUNLIN_DEVICE Fragment load_chunk(const uint8_t* tile, WeightFormat format, int strip, int chunk, int lane) {
  const uint4 words = *reinterpret_cast<const uint4*>(tile + code_offset(format, strip, chunk, lane));
  return {words.x, words.y, words.z, words.w};
}

// Reading and decoding are apart, so that a lane can start all its reads before it needs the first.
class TileReader {
 public:
  struct Words {
    TileFragments chunks;
    std::array<uint32_t, 2> scales;
  };

  // The tile starts `offset` bytes into each stage.
  DUNLIN_DEVICE TileReader(WeightFormat format, int offset, int strip, int lane)
      : format_(format),
        codes_(computed_here(offset + code_offset(format, strip, 0, lane))),
        scales_(computed_here(offset + scale_offset(format, strip, lane))) {}

  // Sets only the words that the format has.
  DUNLIN_DEVICE void read(const uint8_t* stage, Words& words) const {
    DUNLIN_UNROLL
    for (int chunk = 0; chunk < kTileSteps; ++chunk) {
      if (chunk < chunks_per_lane(format_)) words.chunks[chunk] = load_chunk(stage + codes_, format_, 0, chunk, 0);
    }
    const auto* scales = reinterpret_cast<const uint32_t*>(stage + scales_);
    if (format_ != WeightFormat::kBf16) words.scales[0] = scales[0];
    if (format_ == WeightFormat::kNvfp4) words.scales[1] = scales[1];
  }

  // Leaves the fragments in `words.chunks`. Later steps come first, as their codes lie in the earlier ones' place.
  DUNLIN_DEVICE void decode(Words& words) const {
    if (format_ == WeightFormat::kNvfp4) {
      DUNLIN_UNROLL
      for (int step = kTileSteps - 1; step >= 0; --step) {
        words.chunks[step] = scaled(Nvfp4Word::unpack(words.chunks[0][step]),
                                    Nvfp4Word::scales(scales_of_block(words.scales[step / 2], step % 2)));
      }
    } else if (format_ == WeightFormat::kMxfp8) {
      DUNLIN_UNROLL
      for (int step = kTileSteps - 1; step >= 0; --step) {
        const uint32_t low = words.chunks[step / 2][step % 2 == 0 ? 0 : 2];
        const uint32_t high = words.chunks[step / 2][step % 2 == 0 ? 1 : 3];
        words.chunks[step] =
            scaled({Mxfp8Word::first(low), Mxfp8Word::second(low), Mxfp8Word::first(high), Mxfp8Word::second(high)},
                   Mxfp8Word::scales(scales_of_block(words.scales[0], step / 2)));
      }
    }
  }

 private:
  WeightFormat format_;
  int codes_;
  int scales_;
};

}  // namespace dunlin::cuda
