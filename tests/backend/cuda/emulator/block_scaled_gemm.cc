#include "backend/cuda/library/block_scaled_gemm.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "backend/cuda/emulator/machine.h"
#include "backend/cuda/emulator/memory.h"
#include "base/error.h"

// The stand-in for the library. It holds its caller to what the real one needs of addresses and sizes.
namespace dunlin::cuda {
namespace {

using emulator::Mistake;

// Tensor maps take multiples of 16 bytes, and read whole tiles of scales.
bool mappable(const void* place, size_t bytes) {
  return reinterpret_cast<uintptr_t>(place) % 16 == 0 && emulator::extent_of(place).holds(place, bytes);
}

// Empty if the library could not read them.
std::vector<float> decode(ScaledRows shape, const uint8_t* codes, const uint8_t* scales, int rows) {
  if (!mappable(codes, shape.code_index(rows, 0)) ||
      !mappable(scales, shape.scale_index(round_up(rows, kScaleTileRows), 0))) {
    return {};
  }
  const bool misreads = emulator::makes(Mistake::kMisreadScales, Site::current());
  const bool mxfp8 = shape.format == WeightFormat::kMxfp8;
  std::vector<float> values(size_t{1} * rows * shape.depth);
  float* value = values.data();
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < shape.depth; ++col) {
      const uint8_t code = codes[shape.code_index(row, col)];
      const uint8_t scale = scales[shape.scale_index(row, col) ^ (misreads ? 1 : 0)];
      *value++ = mxfp8 ? e4m3_to_float(code) * e8m0_to_float(scale)
                       : e2m1_to_float(code >> col % 2 * 4) * (scale < 0x80 ? e4m3_to_float(scale) : NAN);
    }
  }
  return values;
}

void multiply_kernel(const GroupedProduct product) {
  wait_for_earlier_kernels();
  if (thread_index() > 0) return;
  const GroupOperands group(product, block_index().x);
  if (group.rows == 0) return;
  const size_t depth = product.tokens.depth;
  const FloatRows sums{group.sums, product.sums.cols, product.sums.stride};
  const std::vector<float> tokens = decode(product.tokens, group.token_codes, group.token_scales, group.rows);
  const std::vector<float> weights = decode(product.weights, group.weight_codes, group.weight_scales, sums.cols);
  if (tokens.empty() || weights.empty() ||
      !mappable(sums.data, (sums.row(group.rows - 1) + sums.cols - sums.data) * sizeof(float))) {
    fail("group {} of a block-scaled product is misaligned, or leaves its allocation", block_index().x);
  }
  for (int row = 0; row < group.rows; ++row) {
    for (int col = 0; col < sums.cols; ++col) {
      std::array<float, 8> parts{};
      for (size_t k = 0; k < depth; k += parts.size()) {
        for (size_t i = 0; i < parts.size(); ++i)
          parts[i] += tokens[row * depth + k + i] * weights[col * depth + k + i];
      }
      sums.row(row)[col] = std::accumulate(parts.begin(), parts.end(), 0.0F);
    }
  }
}

}  // namespace

void multiply_block_scaled(Stream& stream, const LibraryPlace& place, const GroupedProduct& product) {
  const ScaledRows& tokens = product.tokens;
  const bool possible = place.architecture >= 100 && mappable(place.workspace, place.workspace_bytes()) &&
                        product.groups <= kMostGroups && tokens.format != WeightFormat::kBf16 &&
                        tokens.format == product.weights.format && tokens.depth == product.weights.depth &&
                        tokens.depth % kDepthMultiple == 0 && product.sums.cols % 4 == 0 &&
                        product.sums.stride % 4 == 0;
  if (!possible || emulator::makes(Mistake::kRefuseProduct, Site::current())) {
    fail("the library refused a product in {} on sm_{}", name_of(tokens.format), place.architecture);
  }
  stream.separate();
  launch(stream, multiply_kernel, {{product.groups}, kWarpSize}, product);
  stream.separate();
}

}  // namespace dunlin::cuda
