#include "backend/cuda/attention/block_selector.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "backend/cuda/attention/selection.h"
#include "base/error.h"
#include "base/numbers.h"

namespace dunlin::cuda {
namespace {

constexpr int kWholeTileRows = 192;  // of either kernel, with four index heads
constexpr int kScoresPerSector = 8;

int score_stride(int tokens) { return round_up(divide_up(tokens, kPageTokens), kScoresPerSector); }

// How many rows of the longest sequence have room for their scores. Larger steps go in several turns, each of which
// loads its queries and drains the chip; so it is half the largest step, unless that takes much memory.
int rows_per_turn(int max_rows, int scores_per_row) {
  constexpr int kLeastRows = 3 * kWholeTileRows;
  constexpr int kMostScores = 18 << 20;
  const int wanted = std::min(round_up(max_rows / 2, kWholeTileRows), kMostScores / scores_per_row);
  return std::min(max_rows, std::max(wanted, kLeastRows));
}

// Into how many shares to cut the keys, so that the last wave of blocks ends soonest.
int best_shares(int tiles, int key_blocks, int multiprocessors) {
  constexpr int kSetUpCost = 2;  // of loading a tile's queries, in key blocks
  int best = 1;
  int least_cost = std::numeric_limits<int>::max();
  for (int shares = 1; shares <= std::min(key_blocks, multiprocessors); ++shares) {
    const int cost = divide_up(tiles * shares, multiprocessors) * (divide_up(key_blocks, shares) + kSetUpCost);
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = shares;
  }
  return best;
}

}  // namespace

BlockSelector::BlockSelector(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena)
    : multiprocessors_(chip.multiprocessors),
      wgmma_(paths.wgmma),
      most_blocks_(score_stride(std::max(plan.max_tokens, 1))) {
  if (plan.top_blocks == 0) return;
  const int heads = plan.cache.shape().kv_heads;
  if (plan.top_blocks > kMostTopBlocks || heads > kShortRunQueries) {
    fail("sparse attention on a GPU takes up to {} blocks and {} KV heads, but this model has {} and {}",
         kMostTopBlocks, kShortRunQueries, plan.top_blocks, heads);
  }
  score_count_ = size_t{1} * rows_per_turn(plan.max_rows, heads * most_blocks_) * heads * most_blocks_;
  scores_ = arena.allocate<uint32_t>(score_count_);
  arrivals_ = arena.zeros<int>(plan.max_rows);
}

void BlockSelector::select(Stream& stream, const StepShape& step, const LayerCache& cache, FloatRows heads,
                           const BlockSelection& rule, IndexRows blocks) const {
  int stride = step.decoding ? most_blocks_ : kScoresPerSector;
  for (const RowRun& run : step.host_runs) stride = std::max(stride, score_stride(run.first_position + run.rows));
  if (score_count_ == 0 || stride > most_blocks_) throw std::logic_error("the plan has no room for choosing blocks");
  const auto room = static_cast<int>(std::min<size_t>(score_count_ / stride / cache.shape.kv_heads, step.view.rows));
  const int turn_rows = room == step.view.rows ? room : room / kWholeTileRows * kWholeTileRows;

  heads.data += HeadColumns(cache.shape).index_query;
  Selection selection{step.view, cache, heads, rule, blocks, 0, 0, {scores_, stride, stride}};
  while (selection.end_row < step.view.rows) {
    selection.first_row = selection.end_row;
    selection.end_row = std::min(step.view.rows, selection.first_row + turn_rows);
    if (step.decoding) {
      scan_short_runs(stream, {selection, true, arrivals_}, short_scan_blocks(selection.end_row - selection.first_row));
    } else {
      select_for_runs(stream, selection, step.host_runs);
    }
  }
}

void BlockSelector::select_for_runs(Stream& stream, const Selection& selection, std::span<const RowRun> runs) const {
  int short_runs = 0;
  bool all_short = true;
  for (const RowRun& run : runs) {
    const RowRun part = selection.part_of(run);
    if (part.rows > 0 && !selection.is_short(run)) all_short = false;
    if (selection.contestants(part) == 0) continue;
    if (selection.is_short(run)) {
      ++short_runs;
    } else {
      scan_long(stream, selection, part);
    }
  }
  const bool scan_chooses = short_runs > 0 && all_short;
  if (short_runs > 0) {
    scan_short_runs(stream, {selection, false, scan_chooses ? arrivals_ : nullptr}, short_scan_blocks(short_runs));
  }
  if (!scan_chooses) choose_blocks(stream, selection);
}

void BlockSelector::scan_long(Stream& stream, const Selection& selection, const RowRun& run) const {
  const int tiles = divide_up(run.rows * selection.heads(), wgmma_ ? kWgmmaTileQueries : kTileQueries);
  const Grid grid{tiles, best_shares(tiles, selection.contestants(run), multiprocessors_)};
  (wgmma_ ? scan_long_run_with_wgmma : scan_long_run)(stream, {selection, run}, grid);
}

// Each run takes a block, and at least as many again are shared out by length.
int BlockSelector::short_scan_blocks(int runs) const { return round_up(2 * runs, multiprocessors_); }

}  // namespace dunlin::cuda
