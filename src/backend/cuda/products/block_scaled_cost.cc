#include "backend/cuda/products/block_scaled_cost.h"

#include <algorithm>

#include "backend/cuda/library/block_scaled_gemm.h"
#include "backend/cuda/products/packed_matrix.h"

namespace dunlin::cuda {
namespace {

// Of one multiprocessor, in one cycle. NVFP4 takes twice as many multiply-adds as MXFP8.
struct PeakRates {
  double portable_products;
  double mxfp8_products;
  double memory_bytes;
};

// A B200, where mma.sync reaches about a quarter of the BF16 peak; and an RTX PRO 6000, where it reaches all.
constexpr PeakRates kSm100{1024, 8192, 29};
constexpr PeakRates kSm120{512, 1024, 3.6};

// The shares of those that good kernels get.
constexpr double kProductShare = 2.0 / 3;
constexpr double kMemoryShare = 0.85;
constexpr double kLaunchCycles = 6000;

}  // namespace

double cycles_saved_by_library(const Chip& chip, const ProductSize& size) {
  const PeakRates peak = chip.architecture < 120 ? kSm100 : kSm120;
  const auto moving = [&](double bytes) { return bytes / (kMemoryShare * peak.memory_bytes * chip.multiprocessors); };
  const auto multiplying = [&](double tokens, double rate) {
    return tokens * size.outputs * size.depth / (kProductShare * rate * chip.multiprocessors);
  };
  const double tokens = size.tokens;
  const double visited = std::min(size.groups, size.tokens);
  const double value_bytes = static_cast<double>(tile_bytes(size.format)) / (kPanelRows * kTileCols);
  const double weights = moving(visited * size.outputs * size.depth * value_bytes);
  const double portable = std::max(weights, multiplying(tokens, peak.portable_products));

  // A group's last tile of tokens is half empty, on average.
  const double product = multiplying(tokens + visited * kScaleTileRows / 2,
                                     peak.mxfp8_products * (size.format == WeightFormat::kNvfp4 ? 2 : 1));
  const double activations = moving(tokens * size.depth * (sizeof(uint16_t) + value_bytes) +
                                    (size.staged ? 2 * tokens * size.outputs * sizeof(float) : 0));
  const double launches = (1 + 3 * size.batches) * kLaunchCycles;
  return portable - (2 * weights + std::max(weights, product) + activations + launches);
}

}  // namespace dunlin::cuda
