#pragma once

#include "backend/cuda/products/product_job.h"

namespace dunlin::cuda {

constexpr int kMaxExperts = 256;
constexpr int kMaxActiveExperts = 32;

struct ChoiceJob {
  Summands terms;  // of the logits: see WeightLoader::pack_router
  const float* bias = nullptr;
  int experts = 0;
  float scale = 1;
  IndexRows chosen;
  FloatRows weights;
};

void choose_experts(Stream& stream, int rows, const ChoiceJob& job);

struct SortJob {
  const RowPlace* places = nullptr;
  int rows = 0;
  IndexRows chosen;
  FloatRows weights;
  const PackedMlp* directory = nullptr;
  int experts = 0;
  ProductKernel kernel = ProductKernel::kFewTokens;
  Visit* visits = nullptr;
  ExpertTile* tiles = nullptr;
  int* tile_count = nullptr;
};

// The order of an expert's visits varies from run to run, but no token's sums depend on its place in a tile.
void sort_visits(Stream& stream, const SortJob& job);

}  // namespace dunlin::cuda
