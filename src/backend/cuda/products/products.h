#pragma once

#include <memory>
#include <span>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/products/packed_matrix.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"

namespace dunlin::cuda {

struct MlpShape {
  WeightFormat gated = WeightFormat::kBf16;
  WeightFormat down = WeightFormat::kBf16;
  int width = 0;
  int hidden = 0;
};

// A layer's MLPs, as kernels find them.
struct MlpDirectory {
  const PackedMlp* routed = nullptr;  // on the device
  int routed_count = 0;
  int routed_width = 0;
  PackedMlp always;  // no rows if there is none
  int largest_tile_bytes = 0;
  GatedActivation activation;
  MlpShape routed_shape;  // from common_shape()
};

// Takes `routed.size()` PackedMlp from the arena.
MlpDirectory make_directory(const PackedMlp& always, std::span<const PackedMlp> routed, GatedActivation activation,
                            Arena& arena);

// Linear layers, the router and the experts.
class Products {
 public:
  // Only allocates, so the arena may be a counting one.
  Products(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena);
  ~Products();

  Summands linear(Stream& stream, const StepShape& step, OperandRows in, const PackedMatrix& matrix, FloatRows out);
  void route(Stream& stream, const StepShape& step, OperandRows in, const PackedMatrix& gate, const float* bias,
             int experts, float scale, IndexRows chosen, FloatRows weights);
  // `chosen` and `weights` are empty for a dense layer.
  Summands experts(Stream& stream, const StepShape& step, OperandRows in, const MlpDirectory& layer, IndexRows chosen,
                   FloatRows weights, FloatRows out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dunlin::cuda
