#pragma once

#include <cstddef>
#include <cstdint>

// Weights, keys and values all have one layout, so that one kernel multiplies by any of them.
//
// A tile is the outputs that the kernel computes together: `width` of them, in panels of one vector's `lanes`. It is
// stored as chunks along the inputs (its depth), so that it is read as one stream. In a chunk each panel is one vector,
// which holds 32 bits for each output: two BF16 values, four E4M3 codes or eight E2M1 codes.
namespace dunlin::cpu {

enum class Encoding { kBf16, kE4m3, kMxfp8, kNvfp4 };

constexpr int kMaxTileWidth = 64;
// Products go this deep at a time, so that the decoded weights stay in the first-level cache.
constexpr int kBlockDepth = 256;
// Every depth is a multiple of this.
constexpr int kDepthMultiple = 32;

constexpr int chunk_depth(Encoding encoding) {
  return encoding == Encoding::kBf16 ? 2 : encoding == Encoding::kNvfp4 ? 8 : 4;
}

// The inputs that share a scale byte, or 0. A tile's scales are a stream of their own: one for each output, repeated.
constexpr int scale_depth(Encoding encoding) {
  return encoding == Encoding::kMxfp8 ? 32 : encoding == Encoding::kNvfp4 ? 16 : 0;
}

// A packed NVFP4 scale counts down from the largest one, in eighths of an octave, so that applying it is a saturating
// subtraction. This is the top twelve bits of the float32 that the byte 0 stands for.
constexpr int kLargestNvfp4Scale = (135 << 3) + 7;

struct TileLayout {
  int lanes;
  int width;
  // The target multiplies pairs of BF16. The others multiply float32, and so do not round their inputs.
  bool paired;

  constexpr size_t code_bytes(Encoding encoding, size_t depth) const {
    return depth / chunk_depth(encoding) * width * 4;
  }

  constexpr size_t scale_bytes(Encoding encoding, size_t depth) const {
    return scale_depth(encoding) == 0 ? 0 : depth / scale_depth(encoding) * width;
  }

  // A BF16 or E4M3 value is at the sum of these two offsets. E4M3 codes are ordered for the target's unpacking.
  constexpr size_t output_offset(Encoding encoding, size_t output) const {
    if (encoding == Encoding::kBf16) return output * 4;
    return paired ? output / 4 * 16 + output % 4 * 2 : output / lanes * lanes * 4 + output % lanes;
  }

  constexpr size_t input_offset(Encoding encoding, size_t input) const {
    if (encoding == Encoding::kBf16) return code_bytes(encoding, input) + input % 2 * 2;
    return code_bytes(encoding, input) + (paired ? input % 4 / 2 * 8 + input % 2 : input % 4 * lanes);
  }

  // Activations enter a product as operands: rows of kBlockDepth numbers in the type that the target multiplies.
  constexpr size_t operand_bytes() const { return paired ? 2 : 4; }
  constexpr size_t operand_row_bytes() const { return kBlockDepth * operand_bytes(); }
};

}  // namespace dunlin::cpu
