#include "backend/cuda/attention/index_scan.cuh"
#include "backend/cuda/hardware/wgmma.cuh"

// The index scan of a long run on Hopper. One warpgroup brings key blocks, widening FP8 on the way. Two others keep
// queries in registers, and take turns: one multiplies while the other finds the maxima of its last product.
namespace dunlin::cuda {
namespace {

constexpr int kMultipliers = 2;
constexpr int kMultiplierThreads = kMultipliers * kWarpgroupSize;
constexpr int kThreads = kMultiplierThreads + kWarpgroupSize;
constexpr int kRoundQueries = kMultiplierThreads / kWarpSize * kFragmentQueries;  // one product of each multiplier
constexpr int kMostRounds = kWgmmaTileQueries / kRoundQueries;
constexpr int kStages = 4;

template <class Keys>
struct ScanMemory {
  static constexpr int kKeyBytes = 2 * Keys::kDim;

  uint8_t keys[kStages][kPageTokens * kKeyBytes];
  Barrier filled[kStages];
  Barrier emptied[kStages];
};

// By the whole warpgroup, 64 channels at a time.
template <class Keys>
DUNLIN_DEVICE void widen_keys(const uint8_t* keys, uint8_t* tile, int thread) {
  constexpr int kTokensAtOnce = kWarpgroupSize / 4;
  constexpr int kPieces = kPageTokens / kTokensAtOnce;
  DUNLIN_NO_UNROLL
  for (int half = 0; half < Keys::kDim / 64; ++half) {
    const int channel = 64 * half + thread % 4 * 16;
    // The swizzle repeats after kTokensAtOnce tokens.
    const auto offset = [&](int key_bytes, int piece, int byte) {
      return index_key_offset(key_bytes, piece * kTokensAtOnce, 0) + index_key_offset(key_bytes, thread / 4, byte);
    };
    uint4 codes[kPieces];
    DUNLIN_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      codes[piece] = load_fresh(reinterpret_cast<const uint4*>(keys + offset(Keys::kDim, piece, channel)));
    }
    DUNLIN_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto widen = [&](uint32_t low, uint32_t high, int byte) {
        *reinterpret_cast<uint4*>(tile + offset(2 * Keys::kDim, piece, byte)) = {
            e4m3_to_f16_pair(low & 0xFFFF), upper_e4m3_to_f16_pair(low), e4m3_to_f16_pair(high & 0xFFFF),
            upper_e4m3_to_f16_pair(high)};
      };
      widen(codes[piece].x, codes[piece].y, 2 * channel);
      widen(codes[piece].z, codes[piece].w, 2 * channel + 16);
    }
  }
}

template <class Keys>
DUNLIN_DEVICE void bring_keys(const LayerCache& cache, const ScanTask& task, ScanMemory<Keys>& memory) {
  const int thread = thread_index() - kMultiplierThreads;
  if (!Keys::kFp8 && thread != 0) return;
  const int* page = task.pages + task.first_block;
  const int blocks = task.end_block - task.first_block;
  DUNLIN_NO_UNROLL
  for (int index = 0; index < blocks; ++index, ++page) {
    const uint8_t* keys = cache.index_keys(*page);
    const int stage = index % kStages;
    wait_for_phase(memory.emptied[stage], (index / kStages + 1) % 2);
    if constexpr (Keys::kFp8) {
      if (thread == 0 && index + 2 < blocks) prefetch_to_l2(cache.index_keys(page[2]), Keys::kBlockBytes);
      widen_keys<Keys>(keys, memory.keys[stage], thread);
      fence_async_proxy();
      arrive(memory.filled[stage]);
    } else {
      arrive_expecting(memory.filled[stage], Keys::kBlockBytes);
      copy_bulk(memory.keys[stage], keys, Keys::kBlockBytes, memory.filled[stage], Reuse::kLikely);
    }
  }
}

template <class Keys>
DUNLIN_DEVICE void multiply(const Selection& selection, const ScanTask& task, ScanMemory<Keys>& memory, int warp) {
  if (task.first_block == task.end_block) return;
  const int group = warp / 4;
  const int my_turn = 1 + group;
  const int other_turn = 2 - group;
  typename Keys::Queries queries[kMostRounds];
  DUNLIN_UNROLL
  for (int round = 0; round < kMostRounds; ++round) {
    queries[round] = load_queries<Keys, false>(selection, task, round * kRoundQueries + warp * kFragmentQueries);
    DUNLIN_UNROLL
    for (Fragment& fragment : queries[round]) pin_registers(fragment);
  }
  const int query = warp * kFragmentQueries + BestScores::query_of_lane();
  const int later_queries = lane_index() % 4 < 2 ? task.queries - query : 0;
  uint32_t* scores = selection.scores.row(task.first_query + query) + task.first_block;

  Sums sums[kPageTokens / 8]{};
  if (group == 1) arrive_threads(other_turn, kMultiplierThreads);
  DUNLIN_NO_UNROLL
  for (int index = 0; index < task.end_block - task.first_block; ++index) {
    const int stage = index % kStages;
    wait_for_phase(memory.filled[stage], index / kStages % 2);
    const uint64_t tile = swizzled_tile(memory.keys[stage]);
    DUNLIN_UNROLL
    for (int round = 0; round < kMostRounds; ++round) {
      if (round * kRoundQueries >= task.queries) break;
      sync_threads(my_turn, kMultiplierThreads);
      begin_wgmma();
      DUNLIN_UNROLL
      for (int step = 0; step < Keys::kDim / 16; ++step) {
        const int offset = index_key_offset(memory.kKeyBytes, 0, 32 * step);
        wgmma<kPageTokens, Keys::kType>(sums, queries[round][step], tile + offset / 16, step > 0);
      }
      commit_wgmma();
      arrive_threads(other_turn, kMultiplierThreads);
      wait_for_wgmma<0>();
      BestScores best;
      DUNLIN_UNROLL
      for (Sums& eight : sums) {
        pin_registers(eight);
        best.include(eight);
      }
      const uint32_t score = ordered_key(best.over_lanes());
      if (round * kRoundQueries < later_queries)
        scores[round * kRoundQueries * selection.scores.stride + index] = score;
    }
    if (lane_index() == 0) arrive(memory.emptied[stage]);
  }
  if (group == 0) sync_threads(my_turn, kMultiplierThreads);  // takes the other's last arrival
}

template <class Keys>
DUNLIN_KERNEL(kThreads, 1)
long_run_wgmma_kernel(const LongRunScan arguments) {
  if (!has_wgmma()) return;
  let_next_kernel_start();
  auto& memory = *shared_memory<ScanMemory<Keys>>();
  if (thread_index() < kStages) {
    init_barrier(memory.filled[thread_index()], Keys::kFp8 ? kWarpgroupSize : 1);
    init_barrier(memory.emptied[thread_index()], kMultiplierThreads / kWarpSize);
  }
  sync_block();
  wait_for_earlier_kernels();

  const int warp = warp_index();
  if (warp >= kMultiplierThreads / kWarpSize) {
    release_registers<56>();
    bring_keys(arguments.selection.cache, long_run_task(arguments, kWgmmaTileQueries), memory);
  } else {
    claim_registers<224>();
    multiply(arguments.selection, long_run_task(arguments, kWgmmaTileQueries), memory, warp);
  }
}

}  // namespace

void scan_long_run_with_wgmma(Stream& stream, const LongRunScan& scan, Grid grid) {
  with_index_keys(scan.selection.cache, [&]<class Keys>(Keys) {
    launch(stream, long_run_wgmma_kernel<Keys>, {grid, kThreads, sizeof(ScanMemory<Keys>)}, scan);
  });
}

}  // namespace dunlin::cuda
