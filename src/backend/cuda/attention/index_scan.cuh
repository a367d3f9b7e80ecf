#pragma once

#include <algorithm>
#include <array>

#include "backend/cuda/attention/index_block.cuh"
#include "backend/cuda/attention/selection.h"
#include "backend/cuda/hardware/mma.cuh"
#include "backend/cuda/hardware/widening.cuh"
#include "backend/cuda/warp.cuh"

// What the index scans share. Queries are the rows of a product and a block's keys its columns.
namespace dunlin::cuda {

constexpr int kFragmentQueries = 16;

template <int kHeadDim, bool kIsFp8>
struct IndexKeys {
  static constexpr int kDim = kHeadDim;
  static constexpr bool kFp8 = kIsFp8;
  static constexpr Half kType = kFp8 ? Half::kF16 : Half::kBf16;  // E4M3 widens to F16 in one instruction
  static constexpr int kKeyBytes = kFp8 ? kDim : 2 * kDim;
  static constexpr int kBlockBytes = kPageTokens * kKeyBytes;

  using Queries = std::array<Fragment, kDim / 16>;
};

template <class Body>
void with_index_keys(const LayerCache& cache, const Body& body) {
  const bool fp8 = cache.index_format == CacheFormat::kFp8;
  if (cache.shape.head_dim == 128) return fp8 ? body(IndexKeys<128, true>{}) : body(IndexKeys<128, false>{});
  return fp8 ? body(IndexKeys<64, true>{}) : body(IndexKeys<64, false>{});
}

// What one block of threads scores.
struct ScanTask {
  int first_query = 0;
  int queries = 0;
  const int* pages = nullptr;
  int first_block = 0;
  int end_block = 0;
};

DUNLIN_DEVICE ScanTask share_of_keys(const Selection& selection, int first_query, int queries, int slot,
                                     int contestants, int share, int shares) {
  const auto boundary = [&](int index) {
    return selection.rule.initial_blocks + contestants / shares * index + std::min(index, contestants % shares);
  };
  return {first_query, queries, selection.step.pages(slot), boundary(share), boundary(share + 1)};
}

// Later tiles see more keys, so they go first.
DUNLIN_DEVICE ScanTask long_run_task(const LongRunScan& scan, int tile_queries) {
  const auto& [selection, run] = scan;
  const int first = (grid_size().x - 1 - block_index().x) * tile_queries;
  const int queries = std::min(tile_queries, run.rows * selection.heads() - first);
  const int contestants = selection.contestants(run.first_position + (first + queries - 1) / selection.heads());
  return share_of_keys(selection, selection.first_query(run.first_row) + first, queries, run.slot, contestants,
                       block_index().y, grid_size().y);
}

// Sixteen of a task's queries, where the last stands in for any past it. With `kByFours`, lane t holds channels 4t to
// 4t + 3 of each sixteen, which is how load_matrices() deals out FP8 keys.
template <class Keys, bool kByFours>
DUNLIN_DEVICE Keys::Queries load_queries(const Selection& selection, const ScanTask& task, int first) {
  typename Keys::Queries fragments;
  DUNLIN_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = task.first_query + std::min(first + 8 * half + lane_index() / 4, task.queries - 1);
    const float* channels = selection.index_queries.row(selection.first_row + query / selection.heads()) +
                            query % selection.heads() * Keys::kDim + lane_index() % 4 * (kByFours ? 4 : 2);
    DUNLIN_UNROLL
    for (int pair = 0; pair < Keys::kDim / 8; ++pair) {
      const int channel = pair / 2 * 16 + pair % 2 * (kByFours ? 2 : 8);
      const float2 values = *reinterpret_cast<const float2*>(channels + channel);
      fragments[pair / 2][pair % 2 * 2 + half] =
          Keys::kFp8 ? f16_pair(values.x, values.y) : bf16_pair(values.x, values.y);
    }
  }
  return fragments;
}

// The running maxima of a lane's two queries. They pass over NaN.
struct BestScores {
  float upper = -INFINITY;
  float lower = -INFINITY;

  DUNLIN_DEVICE void include(const Sums& sums) {
    upper = fmaxf(upper, fmaxf(sums[0], sums[1]));
    lower = fmaxf(lower, fmaxf(sums[2], sums[3]));
  }

  // Which of the sixteen queries over_lanes() gives this lane. Lanes 4g + 2 and 4g + 3 repeat their neighbours.
  DUNLIN_DEVICE static int query_of_lane() { return lane_index() / 4 + lane_index() % 2 * 8; }

  DUNLIN_DEVICE float over_lanes() const {
    const bool odd = lane_index() % 2 != 0;
    const float best = fmaxf(odd ? lower : upper, shuffle_xor(odd ? upper : lower, 1));
    return fmaxf(best, shuffle_xor(best, 2));
  }
};

}  // namespace dunlin::cuda
