#pragma once

#include <cstdint>
#include <optional>

#include "backend/backend.h"
#include "backend/gpu.h"
#include "checkpoint/config.h"
#include "checkpoint/weights.h"

namespace dunlin {

struct MemoryRequest {
  uint64_t usable_bytes = 0;
  CacheFormat kv_format = CacheFormat::kBf16;
  CacheFormat index_format = CacheFormat::kBf16;
  int max_sequences = 0;
  int max_step_rows = 0;
  std::optional<int> max_model_len;
  std::optional<uint64_t> cache_bytes;
  int threads = 1;
  std::optional<Gpu> gpu;  // whose memory to plan, instead of the host's
  cuda::BackendOptions gpu_options;
};

struct MemoryPlan {
  BackendPlan backend;
  int max_step_outputs = 0;
  int max_model_len = 0;
  uint64_t weight_bytes = 0;
  uint64_t scratch_bytes = 0;  // all but the weights and the cache: exact on a GPU, and at most this on the host

  uint64_t cache_bytes() const { return backend.pages * backend.cache.page_bytes(); }
  uint64_t total_bytes() const { return weight_bytes + scratch_bytes + cache_bytes(); }
};

// Sizes everything from shapes alone. Throws an Error that names the setting to change if something cannot fit.
MemoryPlan plan_memory(const ModelConfig& config, const StoredWeights& weights, const MemoryRequest& request);

}  // namespace dunlin
