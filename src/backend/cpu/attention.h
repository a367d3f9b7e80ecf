#pragma once

#include <vector>

#include "backend/cpu/paged_cache.h"
#include "backend/host/buffers.h"
#include "backend/host/slots.h"
#include "backend/host/thread_pool.h"

namespace dunlin::cpu {

// Dense and sparse attention, for decoding and prefill, as one loop. A task takes a few neighbouring tokens and one KV
// head, and visits each block that any of them sees, once. Where that gives too few tasks, the blocks are split too.
class Attention {
 public:
  Attention(const Kernels& kernels, const PagedCache& cache, host::Arena& arena, host::ThreadPool& pool);

  void run(int layer, const host::Slots& slots, const host::Floats& heads, const host::Integers* blocks,
           const host::Floats& out);

 private:
  // A block, and neighbouring tokens of a task that see it.
  struct Visit {
    int block;
    int first_token;
    int tokens;
  };

  struct Task {
    int layer;
    host::Run tile;
    int kv_head;
    int split;
    int splits;
  };

  // Unnormalised outputs, with a row for each query head of each token.
  struct Partial {
    float* outputs;
    RunningSoftmax* states;
  };

  struct Scratch {
    uint8_t* queries;
    float* scores;
    uint8_t* weights;
    std::vector<Visit> visits;
  };

  void plan_visits(const Task& task, const host::Integers* blocks, std::vector<Visit>& visits) const;
  void compute(const Task& task, const host::Floats& heads, Scratch& scratch, const Partial& partial) const;
  void visit(const Task& task, const Visit& visit, int next_block, const Scratch& scratch,
             const Partial& partial) const;
  void merge(const Task& task, std::span<const Partial> partials, const host::Floats& out) const;

  const Kernels& kernels_;
  const PagedCache& cache_;
  host::ThreadPool& pool_;
  const AttentionShape shape_;
  const int group_size_;
  const int tile_tokens_;
  const int visit_tokens_;
  std::vector<Scratch> scratch_;   // by thread
  std::vector<Partial> partials_;  // by thread, then by split task
  std::vector<Task> tasks_;
};

}  // namespace dunlin::cpu
