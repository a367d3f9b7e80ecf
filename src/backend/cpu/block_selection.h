#pragma once

#include <vector>

#include "backend/cpu/paged_cache.h"
#include "backend/host/buffers.h"
#include "backend/host/slots.h"
#include "backend/host/thread_pool.h"

namespace dunlin::cpu {

// The index scan. All index heads of a few neighbouring tokens share one pass over the keys, and each keeps only its
// best blocks so far, so memory does not grow with the context.
class BlockSelector {
 public:
  BlockSelector(const Kernels& kernels, const PagedCache& cache, host::Arena& arena, host::ThreadPool& pool);

  void run(int layer, const host::Slots& slots, const host::Floats& heads, const BlockSelection& rule,
           const host::Integers& blocks);

 private:
  struct Candidate {
    float score;
    int block;
  };

  // A range of blocks for a tile of tokens. Each of its queries has a list in `best_`, best first.
  struct Task {
    host::Run tile;
    int first_block;
    int end_block;
    size_t first_list;
    int splits;  // in the first task of a tile; 0 in the others
  };

  struct Scratch {
    uint8_t* queries;
    float* scores;
  };

  void scan(int layer, const Task& task, const host::Floats& heads, const BlockSelection& rule, const Scratch& scratch);
  void write(std::span<const Task> splits, const BlockSelection& rule, const host::Integers& blocks);
  std::span<Candidate> list(const Task& task, int query, const BlockSelection& rule);
  static void offer(std::span<Candidate> best, Candidate candidate);

  const Kernels& kernels_;
  const PagedCache& cache_;
  host::ThreadPool& pool_;
  const AttentionShape shape_;
  const int tile_tokens_;
  std::vector<Scratch> scratch_;
  std::vector<Task> tasks_;
  std::vector<Candidate> best_;
};

}  // namespace dunlin::cpu
