#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backend/cuda/attention/layer_cache.h"
#include "backend/cuda/views.h"
#include "base/numbers.h"

// What the attention kernels share: one call's arguments, and the rule that deals its rows among them.
namespace dunlin::cuda {

// A unit is the query heads of one KV head that fill the rows of one mma().
constexpr int kUnitHeads = 16;

struct HeadGroups {
  explicit HeadGroups(const AttentionShape& shape)
      : size(shape.query_heads / shape.kv_heads),
        units_each(divide_up(size, kUnitHeads)),
        units(units_each * shape.kv_heads) {}

  constexpr int kv_head(int unit) const { return unit / units_each; }
  constexpr int first_head(int unit) const { return kv_head(unit) * size + unit % units_each * kUnitHeads; }
  constexpr int heads(int unit) const { return std::min(size - unit % units_each * kUnitHeads, int{kUnitHeads}); }

  int size, units_each, units;
};

// Sparse prefill sorts this many rows at a time, by up to this many blocks.
constexpr int kGatherRows = 4096;
constexpr int kGatherBlocks = 16384;

struct AttendCall {
  // Earlier positions see every block, so their lists are not read.
  constexpr bool selects(int position) const { return top_blocks > 0 && position >= top_blocks * kPageTokens; }

  constexpr int visible_tokens(int position) const {
    return selects(position) ? (top_blocks - 1) * kPageTokens + position % kPageTokens + 1 : position + 1;
  }

  constexpr const int* chosen_blocks(int row, int kv_head) const {
    return blocks.row(row) + static_cast<ptrdiff_t>(kv_head * top_blocks);
  }

  // Whether enough rows of a run read each block to be worth sharing its load. The others attend one by one.
  constexpr bool shares_blocks(const RowRun& run) const {
    constexpr int kFewestDenseRows = 3;
    constexpr int kFewestSparseRows = 32;
    constexpr int kFewestReaders = 3;
    const int last = run.first_position + run.rows - 1;
    if (!selects(last)) return run.rows >= kFewestDenseRows;
    const int block_count = last / kPageTokens + 1;
    return run.rows >= kFewestSparseRows && block_count <= kGatherBlocks &&
           std::min(run.rows, int{kGatherRows}) * top_blocks >= kFewestReaders * block_count;
  }

  StepView step;
  LayerCache cache;
  HeadGroups groups;
  FloatRows heads;
  IndexRows blocks;
  OperandRows out;
  int top_blocks;     // 0 in a dense layer
  float score_scale;  // from a query times a stored key to a power of two
};

// Some rows of a run, and their share of a launch.
struct Span : RowRun {
  constexpr int blocks() const { return divide_up(first_position + rows, int{kPageTokens}); }

  int first_job = 0;
  int first_scratch = 0;
  int pieces = 1;  // into which its keys are split
};

// Travels in a kernel's arguments.
struct Spans {
  static constexpr int kMost = 32;

  void add(Span span, int span_jobs) {
    span.first_job = jobs;
    list.at(count++) = span;
    jobs += span_jobs;
  }

  constexpr Span with_job(int job) const {
    int index = 0;
    while (index + 1 < count && list[index + 1].first_job <= job) ++index;
    return list[index];
  }

  std::array<Span, kMost> list;
  int count = 0;
  int jobs = 0;
};

// A head's result over some of its keys, before the division by `sum`. Weights are relative to 2^`max`.
struct alignas(8) PartTotals {
  float max, sum;
};

struct Parts {
  float* values = nullptr;       // [part, query head, channel]
  PartTotals* totals = nullptr;  // [part, query head]
};

}  // namespace dunlin::cuda
