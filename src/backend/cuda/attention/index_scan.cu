#include "backend/cuda/attention/choose_blocks.cuh"
#include "backend/cuda/attention/index_scan.cuh"
#include "backend/cuda/hardware/arrivals.cuh"

// The index scan of every chip. Key blocks stream through a ring in shared memory. For a short run the warps divide
// each block's tokens, and for a long one the queries.
namespace dunlin::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLongRunSets = kTileQueries / kWarps / kFragmentQueries;
constexpr int kRingBytes = 96 * 1024;
constexpr int kMostStages = kRingBytes / IndexKeys<64, true>::kBlockBytes;
static_assert(kShortRunQueries == 2 * kFragmentQueries);
static_assert(kWarps * sizeof(ChoiceMemory) <= kRingBytes);

struct ScanMemory {
  uint8_t ring[kRingBytes];                                // and after the scan, each warp's ChoiceMemory
  float best[2][kWarps][kLongRunSets * kFragmentQueries];  // by the parity of the block
  Barrier filled[kMostStages];
};

template <class Keys>
class KeyRing {
 public:
  DUNLIN_DEVICE KeyRing(const LayerCache& cache, const ScanTask& task, Reuse reuse)
      : memory_(*shared_memory<ScanMemory>()),
        cache_(cache),
        pages_(task.pages + task.first_block),
        blocks_(task.end_block - task.first_block),
        reuse_(reuse) {
    int pages[kStages];
    DUNLIN_UNROLL
    for (int index = 0; index < kStages; ++index) pages[index] = page(index);
    if (thread_index() < kStages) init_barrier(memory_.filled[thread_index()], has_bulk_copies() ? 1 : kThreads);
    sync_block();
    DUNLIN_UNROLL
    for (int index = 0; index < kStages; ++index) fetch(index, pages[index]);
  }

  DUNLIN_DEVICE const uint8_t* wait_for(int index) {
    next_page_ = page(index + kStages);
    wait_for_phase(memory_.filled[index % kStages], index / kStages % 2);
    return stage(index);
  }

  // One of the blocks that will first replace others, or null.
  DUNLIN_DEVICE const uint8_t* after_first_stages(int index) const {
    return index < kStages && kStages + index < blocks_ ? cache_.index_keys(page(kStages + index)) : nullptr;
  }

  // Once no thread reads the block any more.
  DUNLIN_DEVICE void replace(int index) { fetch(index + kStages, next_page_); }

 private:
  static constexpr int kStages = kRingBytes / Keys::kBlockBytes;

  DUNLIN_DEVICE int page(int index) const { return index < blocks_ ? pages_[index] : 0; }
  DUNLIN_DEVICE uint8_t* stage(int index) const { return memory_.ring + index % kStages * Keys::kBlockBytes; }

  DUNLIN_DEVICE void fetch(int index, int from_page) {
    if (index >= blocks_) return;
    const uint8_t* keys = cache_.index_keys(from_page);
    Barrier& filled = memory_.filled[index % kStages];
    if (!has_bulk_copies()) {
      const int own = 16 * thread_index();
      DUNLIN_UNROLL
      for (int first = 0; first < Keys::kBlockBytes; first += 16 * kThreads) {
        copy_async(stage(index) + first + own, keys + first + own);
      }
      arrive_after_copies(filled);
    } else if (thread_index() == 0) {
      arrive_expecting(filled, Keys::kBlockBytes);
      copy_bulk(stage(index), keys, Keys::kBlockBytes, filled, reuse_);
    }
  }

  ScanMemory& memory_;
  const LayerCache& cache_;
  const int* pages_;
  int blocks_;
  Reuse reuse_;
  int next_page_ = 0;
};

// Multiplies sixteen tokens of a block by each of the warp's sets of queries.
template <class Keys, int kSets>
DUNLIN_DEVICE void score_tokens(const uint8_t* block, int first_token, const typename Keys::Queries (&queries)[kSets],
                                BestScores (&best)[kSets]) {
  Sums sums[kSets][2]{};
  const int token = first_token + lane_index() / 16 * 8 + lane_index() % 8;
  DUNLIN_UNROLL
  for (int run = 0; run < Keys::kKeyBytes / 32; ++run) {
    const Fragment keys =
        load_matrices(block + index_key_offset(Keys::kKeyBytes, token, 32 * run + lane_index() / 8 % 2 * 16));
    DUNLIN_UNROLL
    for (int set = 0; set < kSets; ++set) {
      if constexpr (Keys::kFp8) {
        DUNLIN_UNROLL
        for (int i = 0; i < 4; ++i) {
          mma<Half::kF16>(sums[set][i / 2], queries[set][2 * run + i % 2], e4m3_to_f16_pair(keys[i] & 0xFFFF),
                          upper_e4m3_to_f16_pair(keys[i]));
        }
      } else {
        mma(sums[set][0], queries[set][run], keys[0], keys[1]);
        mma(sums[set][1], queries[set][run], keys[2], keys[3]);
      }
    }
  }
  DUNLIN_UNROLL
  for (int set = 0; set < kSets; ++set) {
    best[set].include(sums[set][0]);
    best[set].include(sums[set][1]);
  }
}

// The warps form `teams`, which divide the queries. A team's members divide each block's tokens.
template <class Keys, int kSets>
DUNLIN_DEVICE void score_blocks(const Selection& selection, const ScanTask& task, int teams, KeyRing<Keys>& ring) {
  constexpr int kTeamQueries = kSets * kFragmentQueries;
  const int warp = warp_index();
  const int members = kWarps / teams;
  const int first_query = warp / members * kTeamQueries;
  const int tokens = kPageTokens / kWarps * teams;
  const int first_token = warp % members * tokens;
  typename Keys::Queries queries[kSets];
  DUNLIN_UNROLL
  for (int set = 0; set < kSets; ++set) {
    queries[set] = load_queries<Keys, Keys::kFp8>(selection, task, first_query + set * kFragmentQueries);
  }

  for (int index = 0; index < task.end_block - task.first_block; ++index) {
    const uint8_t* keys = ring.wait_for(index);
    auto& warp_best = shared_memory<ScanMemory>()->best[index % 2];
    if (first_query < task.queries) {
      BestScores best[kSets];
      DUNLIN_NO_UNROLL
      for (int token = 0; token < tokens; token += 16) score_tokens<Keys>(keys, first_token + token, queries, best);
      DUNLIN_UNROLL
      for (int set = 0; set < kSets; ++set) {
        const float score = best[set].over_lanes();
        if (lane_index() % 4 < 2) warp_best[warp][set * kFragmentQueries + BestScores::query_of_lane()] = score;
      }
    }
    sync_block();
    ring.replace(index);
    if (const int query = thread_index(); query < task.queries) {
      float score = -INFINITY;
      DUNLIN_UNROLL
      for (int member = 0; member < kWarps; ++member) {
        if (member < members)
          score = fmaxf(score, warp_best[query / kTeamQueries * members + member][query % kTeamQueries]);
      }
      selection.scores.row(task.first_query + query)[task.first_block + index] = ordered_key(score);
    }
  }
}

template <class Keys>
DUNLIN_KERNEL(kThreads, 1)
long_run_kernel(const LongRunScan arguments) {
  let_next_kernel_start();
  const ScanTask task = long_run_task(arguments, kTileQueries);
  wait_for_earlier_kernels();
  if (task.first_block == task.end_block) return;
  KeyRing<Keys> ring(arguments.selection.cache, task, Reuse::kLikely);
  score_blocks<Keys, kLongRunSets>(arguments.selection, task, kWarps, ring);
}

struct RunShare {
  int run = 0;
  int share = 0;
  int shares = 0;  // none: this block has no run
};

// Each short run with contestants gets one block, and the rest of the grid is divided by their numbers.
DUNLIN_DEVICE RunShare find_share(const Selection& selection) {
  const StepView& step = selection.step;
  const auto contestants_from = [&](int first) {
    if (first + lane_index() >= step.run_count) return 0;
    const RowRun run = step.runs[first + lane_index()];
    return selection.is_short(run) ? selection.contestants(selection.part_of(run)) : 0;
  };
  int total = 0;
  int spare = grid_size().x;
  DUNLIN_NO_UNROLL
  for (int first = 0; first < step.run_count; first += kWarpSize) {
    const int contestants = contestants_from(first);
    total += warp_sum(contestants);
    spare -= count_bits(ballot(contestants > 0));
  }
  int block = block_index().x;
  for (int first = 0; total > 0 && first < step.run_count; first += kWarpSize) {
    const int contestants = contestants_from(first);
    const int shares = std::min(contestants, 1 + static_cast<int>(int64_t{contestants} * spare / total));
    const int end = running_sum(shares);
    const int lane = count_bits(ballot(end <= block));
    if (lane < kWarpSize) return {first + lane, block - shuffle(end - shares, lane), shuffle(shares, lane)};
    block -= shuffle(end, kWarpSize - 1);
  }
  return {};
}

// The wait is inside, so that only the store is left to do after it.
DUNLIN_DEVICE void write_entries_without_scores(const Selection& selection) {
  const int cols = selection.heads() * selection.rule.top_blocks;
  const int count = (selection.end_row - selection.first_row) * cols;
  for (int index = block_index().x * kThreads + thread_index(); index < count; index += grid_size().x * kThreads) {
    const RowPlace place = selection.step.places[selection.first_row + index / cols];
    const int block = entry_without_scores(selection, place, index % selection.rule.top_blocks);
    wait_for_earlier_kernels();
    if (block != kOpenPlace) selection.blocks.row(selection.first_row)[index] = block;
  }
}

template <class Keys>
DUNLIN_KERNEL(kThreads, 2)
short_runs_kernel(const ShortRunScan arguments) {
  let_next_kernel_start();
  const Selection& selection = arguments.selection;
  const bool chooses = arguments.arrivals != nullptr;
  const RunShare mine = find_share(selection);
  if (mine.shares == 0) {
    if (chooses) write_entries_without_scores(selection);
    return wait_for_earlier_kernels();
  }
  const RowRun run = selection.part_of(selection.step.runs[mine.run]);
  const ScanTask task = share_of_keys(selection, selection.first_query(run.first_row), run.rows * selection.heads(),
                                      run.slot, selection.contestants(run), mine.share, mine.shares);
  if (!arguments.keys_settled) wait_for_earlier_kernels();
  KeyRing<Keys> ring(selection.cache, task, Reuse::kOnce);
  const uint8_t* later_keys = ring.after_first_stages(thread_index());
  if (chooses) write_entries_without_scores(selection);
  wait_for_earlier_kernels();
  // The ring is full by now. This keeps the memory busy until the queries have come.
  if (later_keys != nullptr) prefetch_to_l2(later_keys, Keys::kBlockBytes);
  score_blocks<Keys, 1>(selection, task, task.queries > kFragmentQueries ? 2 : 1, ring);

  if (!chooses) return;
  sync_warp();  // the first warp wrote all the scores
  if (!sync_block_any(thread_index() == 0 && count_arrival(arguments.arrivals + mine.run, mine.shares))) return;
  const int warp = warp_index();
  for (int query = warp; query < task.queries; query += kWarps) {
    const int contestants = selection.contestants(run.first_position + query / selection.heads());
    if (contestants == 0) continue;
    choose_by_scores(selection, task.first_query + query, contestants, shared_memory<ChoiceMemory>()[warp]);
  }
}

}  // namespace

void scan_short_runs(Stream& stream, const ShortRunScan& scan, int grid_blocks) {
  with_index_keys(scan.selection.cache, [&]<class Keys>(Keys) {
    launch(stream, short_runs_kernel<Keys>, {{grid_blocks}, kThreads, sizeof(ScanMemory)}, scan);
  });
}

void scan_long_run(Stream& stream, const LongRunScan& scan, Grid grid) {
  with_index_keys(scan.selection.cache, [&]<class Keys>(Keys) {
    launch(stream, long_run_kernel<Keys>, {grid, kThreads, sizeof(ScanMemory)}, scan);
  });
}

}  // namespace dunlin::cuda
