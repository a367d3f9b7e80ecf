#pragma once

#include "backend/cuda/products/packed_matrix.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"
#include "base/layer_math.h"

// What the product kernel is asked to do. One kernel runs linear layers and both halves of the MLPs, in every format.
// Its unit of work, an item, is four panels of weights times a tile of tokens, over a range of columns.
namespace dunlin::cuda {

constexpr int kItemPanels = 4;
constexpr int kMaxStages = 16;

enum class ProductKernel {
  kFewTokens,  // bound by bandwidth
  kManyTokens,
  kWgmma,
};

constexpr int most_tokens(ProductKernel kernel) {
  return kernel == ProductKernel::kFewTokens ? 16 : kernel == ProductKernel::kManyTokens ? 64 : 160;
}

// A tile costs as much as the next multiple of this.
constexpr int token_multiple(ProductKernel kernel) { return kernel == ProductKernel::kFewTokens ? 8 : 32; }

// A stage of the pipeline in shared memory holds a tile of each operand. Barriers and headers come first.
constexpr int kTokenBytes = 2 * kTileCols;
constexpr int kControlBytes = 1024;

// One row's visit to one routed expert. These are sorted by expert.
struct alignas(16) Visit {
  int row = 0;
  int rank = 0;
  float weight = 0;
};

// Neighbouring visits to one expert.
struct alignas(16) ExpertTile {
  int first = 0;
  int count = 0;
  int alone = 0;  // 1 if the expert has no other tile
  PackedMlp weights;
};

// One family of items: tiles of tokens, times blocks of panels, times splits of the columns.
struct ProductGroup {
  OperandRows in;
  OperandRows hidden;  // the output of a gated product
  int blocks = 0;
};

struct ProductJob {
  // Gated: an item's panels are gate, up, gate, up, and it writes their activation. Otherwise it writes to a plane.
  int gated = 0;  // not a bool, which would take a register for the whole kernel
  GatedActivation activation;
  FloatRows out;
  size_t plane_stride = 0;
  int splits = 1;

  // What every row goes through. A gated product has the parts gate and up.
  std::array<PackedPart, kMaxParts> parts{};
  int last_part = 0;  // of a stacked matrix
  ProductGroup common;
  int common_tiles = 0;
  int rows = 0;
  int tile_tokens = 0;

  // The routed experts, if `tiles` is set. Hidden values are in the order of the visits. Their planes follow any
  // common ones, by rank.
  ProductGroup routed;
  const Visit* visits = nullptr;
  const ExpertTile* tiles = nullptr;
  const int* tile_count = nullptr;
  int most_tiles = 0;

  int stages = 0;
  int stage_bytes = 0;
  int stage_tokens = 0;
  int weight_tile_bytes = 0;
  int prefetch_tiles = 0;  // of a block's first item, while earlier kernels still run
};

void launch_product(Stream& stream, ProductKernel kernel, int blocks, const ProductJob& job);

}  // namespace dunlin::cuda
