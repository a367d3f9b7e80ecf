#pragma once

#include <vector>

#include "backend/cuda/attention/layer_cache.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"

namespace dunlin::cuda {

// HeadTransform, with the device's pointers.
struct HeadWeights {
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  const float* index_query_norm = nullptr;
  const float* index_key_norm = nullptr;
  float epsilon = 0;
  const float* rotary_frequencies = nullptr;
  int rotary_pairs = 0;
};

// Adds up the projection, norms and rotates it, and leaves the queries in `heads` and the rest in the cache.
void norm_rotate_store(Stream& stream, const StepShape& step, const LayerCache& cache, const HeadWeights& weights,
                       const Summands& projection, FloatRows heads);

// For checks.
std::vector<float> read_cached_head(Stream& stream, const LayerCache& cache, int page, CachePart part, int head,
                                    int token);

}  // namespace dunlin::cuda
