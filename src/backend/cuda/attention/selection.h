#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/backend.h"
#include "backend/cuda/attention/layer_cache.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"

// The kernels behind BlockSelector. A "query" is one index head of one row.
namespace dunlin::cuda {

constexpr int kMostTopBlocks = 64;
// A run with at most this many queries is short: reading its keys takes longer than multiplying them.
constexpr int kShortRunQueries = 32;

// The choice of blocks for as many of a step's rows as have room for their scores.
struct Selection {
  StepView step;
  LayerCache cache;
  FloatRows index_queries;
  BlockSelection rule;
  IndexRows blocks;
  int first_row = 0;
  int end_row = 0;
  Rows<uint32_t> scores;  // [query, block], as ordered keys

  constexpr int heads() const { return cache.shape.kv_heads; }
  constexpr int first_query(int row) const { return (row - first_row) * heads(); }
  constexpr int* list_of(size_t query) const { return blocks.row(first_row) + query * rule.top_blocks; }
  constexpr bool is_short(const RowRun& run) const { return run.rows * heads() <= kShortRunQueries; }

  constexpr int open_places() const { return rule.top_blocks - rule.initial_blocks - rule.local_blocks; }
  // How many blocks, from rule.initial_blocks on, compete for a position's open places. While all fit, none does.
  constexpr int contestants(int position) const {
    const int seen = position / kPageTokens + 1;
    return seen > rule.top_blocks && open_places() > 0 ? seen - rule.initial_blocks - rule.local_blocks : 0;
  }
  // Those of its last row, which include the others'.
  constexpr int contestants(const RowRun& run) const {
    return run.slot == kNoSlot || run.rows <= 0 ? 0 : contestants(run.first_position + run.rows - 1);
  }

  // May have no rows.
  constexpr RowRun part_of(const RowRun& run) const {
    const int first = run.first_row > first_row ? run.first_row : first_row;
    const int end = run.first_row + run.rows < end_row ? run.first_row + run.rows : end_row;
    return {run.slot, first, end > first ? end - first : 0, run.first_position + first - run.first_row};
  }
};

struct ShortRunScan {
  Selection selection;
  bool keys_settled = false;  // no earlier kernel of the pass writes a block that is scored
  int* arrivals = nullptr;    // a zero for each run. With them the scan also chooses, so all runs must be short.
};

// A grid of query tiles by shares of the keys.
struct LongRunScan {
  Selection selection;
  RowRun run;
};

constexpr int kTileQueries = 256;
constexpr int kWgmmaTileQueries = 384;

// The grid has more blocks than there are runs.
void scan_short_runs(Stream& stream, const ShortRunScan& scan, int grid_blocks);
void scan_long_run(Stream& stream, const LongRunScan& scan, Grid grid);
void scan_long_run_with_wgmma(Stream& stream, const LongRunScan& scan, Grid grid);
void choose_blocks(Stream& stream, const Selection& selection);

}  // namespace dunlin::cuda
