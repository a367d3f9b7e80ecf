#include "backend/cuda/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>
#include <vector>

#include "backend/cuda/attention/attend_launches.h"
#include "base/error.h"

namespace dunlin::cuda {
namespace {

// Keys are split until each multiprocessor has this many jobs.
constexpr int kRowJobsEach = 2;
constexpr int kDenseJobsEach = 4;
// Shorter pieces of a dense tile do not pay for their merge.
constexpr int kFewestPieceBlocks = 8;

RowRun rows_of(const RowRun& run, int first, int rows) {
  return {run.slot, run.first_row + first, rows, run.first_position + first};
}

void check_supported(const BackendPlan& plan) {
  const AttentionShape& shape = plan.cache.shape();
  if (shape.head_dim != 64 && shape.head_dim != 128) {
    fail("attention on a GPU needs heads of 64 or 128 channels, and this model's have {}", shape.head_dim);
  }
  if (plan.cache.format(CachePart::kKey) == CacheFormat::kFloat32) {
    fail("attention on a GPU needs a bfloat16 or fp8 cache, not float32");
  }
}

}  // namespace

struct Attention::State {
  State(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena)
      : wgmma(paths.wgmma),
        shape(plan.cache.shape()),
        groups(shape),
        row_pieces(kRowJobsEach * chip.multiprocessors / groups.units),
        dense_jobs(kDenseJobsEach * chip.multiprocessors),
        top_blocks(plan.top_blocks) {
    const size_t most_blocks = divide_up(plan.max_tokens, kPageTokens);
    const size_t dense_parts = std::min<size_t>(size_t{kHopperTilePairs} * dense_jobs / shape.query_heads,
                                                most_blocks / kFewestPieceBlocks * plan.max_rows);
    const size_t part_heads = std::max<size_t>(dense_parts, row_pieces) * shape.query_heads;
    parts = {arena.allocate<float>(part_heads * shape.head_dim), arena.allocate<PartTotals>(part_heads)};

    if (top_blocks == 0) return;
    gather_rows = std::clamp(plan.max_tokens - top_blocks * kPageTokens, 0, std::min(plan.max_rows, kGatherRows));
    const size_t queries = static_cast<size_t>(gather_rows) * groups.units;
    const size_t results = queries * top_blocks;
    const int span_blocks = std::min<int>(most_blocks, kGatherBlocks);
    const size_t unit_jobs = most_gather_jobs(gather_rows, Spans::kMost * span_blocks, top_blocks);
    gather = {.queries = arena.allocate<uint16_t>(queries * kUnitHeads * shape.head_dim),
              .results = arena.allocate<uint16_t>(results * kUnitHeads * shape.head_dim),
              .totals = arena.allocate<PartTotals>(results * kUnitHeads),
              .readers = arena.allocate<BlockReader>(results),
              .jobs = arena.allocate<GatherJob>(unit_jobs * groups.units)};
  }

  // Where there are too few tiles to fill the chip, long runs split their keys in proportion to their lengths.
  void attend_dense_runs(Stream& stream, const AttendCall& call, std::span<const RowRun> runs) const {
    const auto jobs_of = [&](const RowRun& run) {
      return divide_up(run.rows * groups.size, wgmma ? kHopperTilePairs : kDenseTilePairs) * shape.kv_heads;
    };
    const auto mean_blocks = [](const RowRun& run) -> int64_t {
      return (run.first_position + run.rows / 2) / kPageTokens + 1;
    };
    int64_t work = 0;
    for (const RowRun& run : runs) work += jobs_of(run) * mean_blocks(run);

    Spans all;
    Spans split;
    int used_parts = 0;
    for (const RowRun& run : runs) {
      const int share = static_cast<int>(mean_blocks(run) * dense_jobs / work);
      const int pieces = std::max(std::min(share, run.first_position / kPageTokens / kFewestPieceBlocks), 1);
      const Span span{run, 0, used_parts, pieces};
      all.add(span, jobs_of(run) * pieces);
      if (pieces == 1) continue;
      split.add(span, run.rows);
      used_parts += run.rows * pieces;
    }
    (wgmma ? attend_densely_on_hopper : attend_densely)(stream, call, all, parts);
    if (split.count > 0) merge_dense_parts(stream, call, split, parts);
  }

  void attend_sparse_runs(Stream& stream, const AttendCall& call, std::span<const RowRun> runs) const {
    Spans spans;
    int jobs = 0;
    const auto flush = [&] {
      if (spans.count == 0) return;
      sort_queries_by_block(stream, call, spans, gather);
      attend_by_block(stream, call, jobs, gather, wgmma);
      merge_block_results(stream, call, spans, gather);
      spans = {};
      jobs = 0;
    };
    for (const RowRun& run : runs) {
      const int each = divide_up(run.rows, divide_up(run.rows, gather_rows));
      for (int first = 0; first < run.rows; first += each) {
        const int rows = std::min(each, run.rows - first);
        if (spans.count == Spans::kMost || spans.jobs + rows > gather_rows) flush();
        const Span span{rows_of(run, first, rows), 0, jobs};
        spans.add(span, rows);
        jobs += most_gather_jobs(rows, span.blocks(), call.top_blocks) * groups.units;
      }
    }
    flush();
  }

  bool wgmma;
  AttentionShape shape;
  HeadGroups groups;
  int row_pieces, dense_jobs, top_blocks;
  int gather_rows = 0;
  Parts parts;
  GatherScratch gather;
};

Attention::Attention(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena) {
  check_supported(plan);
  state_ = std::make_unique<State>(chip, paths, plan, arena);
}

Attention::~Attention() = default;

void Attention::attend(Stream& stream, const StepShape& step, const LayerCache& cache, FloatRows heads,
                       IndexRows blocks, OperandRows out) {
  const State& state = *state_;
  const int top_blocks = blocks.cols / state.shape.kv_heads;
  if (top_blocks != 0 && top_blocks != state.top_blocks) {
    fail("a layer attends to {} blocks, and the GPU back end was planned for {}", top_blocks, state.top_blocks);
  }
  const float score_scale = cache.key_scale * std::numbers::log2e_v<float> / std::sqrt(1.0F * state.shape.head_dim);
  const AttendCall call{step.view, cache, state.groups, heads, blocks, out, top_blocks, score_scale};

  int single_rows = step.view.rows;
  std::vector<RowRun> dense;
  std::vector<RowRun> sparse;
  for (const RowRun& run : step.host_runs) {
    if (!call.shares_blocks(run)) continue;
    single_rows -= run.rows;
    const int dense_rows =
        top_blocks == 0 ? run.rows : std::clamp(top_blocks * kPageTokens - run.first_position, 0, run.rows);
    if (dense_rows > 0) dense.push_back(rows_of(run, 0, dense_rows));
    if (dense_rows < run.rows) sparse.push_back(rows_of(run, dense_rows, run.rows - dense_rows));
  }

  if (single_rows > 0) attend_by_row(stream, call, single_rows, state.row_pieces, state.parts);
  std::ranges::stable_sort(dense, std::greater{}, [](const RowRun& run) { return run.first_position + run.rows; });
  for (size_t first = 0; first < dense.size(); first += Spans::kMost) {
    const size_t count = std::min<size_t>(dense.size() - first, Spans::kMost);
    state.attend_dense_runs(stream, call, std::span(dense).subspan(first, count));
  }
  state.attend_sparse_runs(stream, call, sparse);
}

}  // namespace dunlin::cuda
