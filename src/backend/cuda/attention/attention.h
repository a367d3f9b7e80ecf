#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/attention/layer_cache.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"

namespace dunlin::cuda {

// Causal attention over the paged cache.
class Attention {
 public:
  // Only allocates, so the arena may be a counting one.
  Attention(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena);
  ~Attention();

  // `blocks` is empty for a dense layer.
  void attend(Stream& stream, const StepShape& step, const LayerCache& cache, FloatRows heads, IndexRows blocks,
              OperandRows out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dunlin::cuda
