#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/attention/layer_cache.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"

namespace dunlin::cuda {

struct Selection;

// The index scan and the exact choice of blocks.
class BlockSelector {
 public:
  // Only allocates, so the arena may be a counting one.
  BlockSelector(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena);

  void select(Stream& stream, const StepShape& step, const LayerCache& cache, FloatRows heads,
              const BlockSelection& rule, IndexRows blocks) const;

 private:
  void select_for_runs(Stream& stream, const Selection& selection, std::span<const RowRun> runs) const;
  void scan_long(Stream& stream, const Selection& selection, const RowRun& run) const;
  int short_scan_blocks(int runs) const;

  int multiprocessors_;
  bool wgmma_;
  int most_blocks_;  // of a sequence
  size_t score_count_ = 0;
  uint32_t* scores_ = nullptr;
  int* arrivals_ = nullptr;
};

}  // namespace dunlin::cuda
