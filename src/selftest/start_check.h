#pragma once

#include <vector>

#include "backend/gpu.h"
#include "selftest/suite.h"

// The quick form of the suite, which runs before a GPU is trusted with a model.
namespace dunlin::suite {

// What decides which kernels a model runs.
struct KernelUse {
  BackendPlan plan;
  std::vector<WeightFormat> linear_formats;
  std::vector<WeightFormat> mlp_formats;
  int hidden_size = 0;
  GatedActivation activation;
  bool sparse = false;
  int rotary_pairs = 0;
  bool qk_norm = false;
};

Checks quick_checks(const KernelUse& use);

// Returns `wanted` if the checks pass with it, or else no fast path, and logs which. Throws an Error if the portable
// kernels fail too. A model that is all BF16 has no use for the block-scaled path.
cuda::FastPaths check_gpu(const Gpu& gpu, cuda::FastPaths wanted, const KernelUse& use, int threads);

}  // namespace dunlin::suite
