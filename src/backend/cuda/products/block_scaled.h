#pragma once

#include <functional>

#include "backend/cuda/products/block_scaled_cost.h"
#include "backend/cuda/products/block_scaled_jobs.h"
#include "backend/cuda/products/products.h"

namespace dunlin::cuda {

// BF16 unless all have one format for gate and up, and one for down.
MlpShape common_shape(std::span<const PackedMlp> mlps);

using MlpSizes = std::array<ProductSize, 2>;  // gate with up, and down

// Large prefill products on the block-scaled tensor cores. Activations are quantised to the weights' format, and the
// weights are rewritten for the library each time, as many as fit in a bounded scratch.
class BlockScaledProducts {
 public:
  // Runs MLPs that this class does not take.
  using OtherMlps = std::function<Summands(const MlpDirectory& layer, IndexRows chosen)>;

  // Only allocates. It borrows `spare` during its own products, if that is large enough.
  BlockScaledProducts(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena, float* spare,
                      size_t spare_floats);

  bool takes(const StepShape& step, const PackedMatrix& matrix) const;
  Summands linear(Stream& stream, int rows, OperandRows in, const PackedMatrix& matrix, FloatRows out) const;

  // Whether it takes the MLP that always runs, or the routed ones, or both.
  bool takes(const StepShape& step, const MlpDirectory& layer, IndexRows chosen) const;
  Summands experts(Stream& stream, int rows, OperandRows in, const MlpDirectory& layer, IndexRows chosen,
                   FloatRows weights, FloatRows out, const OtherMlps& run_others) const;

 private:
  bool pays(std::span<const ProductSize> products) const;
  int rows_at_once(const ProductSize& size) const;
  int groups_at_once(const ProductSize& size) const;
  ScaledRows token_rows(const ProductSize& size) const;
  FloatRows sum_rows(const ProductSize& size) const;
  void multiply(Stream& stream, const ProductSize& size, RewriteJob job, FloatRows sums) const;
  void run(Stream& stream, const MlpSizes& sizes, OperandRows in, GatedActivation activation, CombineJob combine) const;

  Chip chip_;
  bool on_trial_;
  LibraryPlace library_;
  size_t weight_bytes_ = 0;
  uint8_t* weights_ = nullptr;
  size_t token_values_ = 0;
  uint8_t* token_codes_ = nullptr;
  uint8_t* token_scales_ = nullptr;
  float* input_factors_ = nullptr;
  float* hidden_factors_ = nullptr;
  size_t sum_floats_ = 0;
  float* sums_ = nullptr;
  Token* sorted_ = nullptr;
  TokenSpan* spans_ = nullptr;
  int* places_ = nullptr;
};

}  // namespace dunlin::cuda
