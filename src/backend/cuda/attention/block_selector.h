#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/attention/layer_cache.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"

namespace dunlin::cuda {

// The index scan and the exact choice of blocks.
class BlockSelector {
 public:
  // Only allocates, so the arena may be a counting one.
  BlockSelector(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena);
  ~BlockSelector();

  void select(Stream& stream, const StepShape& step, const LayerCache& cache, FloatRows heads,
              const BlockSelection& rule, IndexRows blocks);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dunlin::cuda
