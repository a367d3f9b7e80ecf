#pragma once

#include <cstdint>
#include <optional>

#include "backend/gpu.h"
#include "checkpoint/config.h"
#include "checkpoint/weights.h"

// What a Decoder takes of a GPU's memory, to the byte, and what is left to the driver.
namespace dunlin {

uint64_t gpu_weight_bytes(const cuda::Module& module, const ModelConfig& config, const StoredWeights& weights);
uint64_t gpu_activation_bytes(const cuda::Module& module, const ModelConfig& config, const BackendPlan& plan);

struct GpuShare {
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;            // once this process has opened the GPU
  std::optional<double> utilization;  // of the total, for this process; by default 0.9, or what is free
  bool whatever_is_free = false;      // instead, as the size of the cache is given
  int layers = 0;
  int largest_graph = 0;
};

// The share, less the driver's context, the kernels' code and the graphs. Throws an Error if it is not free.
uint64_t usable_gpu_bytes(const GpuShare& share);

}  // namespace dunlin
