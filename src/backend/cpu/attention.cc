#include "backend/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/numbers.h"

namespace dunlin::cpu {
namespace {

// Query rows of a task, which share the second-level cache with the blocks, and of a visit, which share the first.
constexpr int kTileRows = 384;
constexpr int kVisitRows = 48;
constexpr int kTasksPerThread = 4;
constexpr int kMinVisitsPerSplit = 4;

}  // namespace

Attention::Attention(const Kernels& kernels, const PagedCache& cache, host::Arena& arena, host::ThreadPool& pool)
    : kernels_(kernels),
      cache_(cache),
      pool_(pool),
      shape_(cache.layout().shape()),
      group_size_(shape_.query_heads / shape_.kv_heads),
      tile_tokens_(std::clamp(kTileRows / group_size_, 1, 64)),
      visit_tokens_(std::max(1, kVisitRows / group_size_)) {
  const size_t tile_rows = size_t{1} * tile_tokens_ * group_size_;
  const size_t visit_rows = size_t{1} * visit_tokens_ * group_size_;
  const size_t row_bytes = kernels.tile.operand_row_bytes();
  for (int thread = 0; thread < pool.threads(); ++thread) {
    scratch_.push_back({arena.allocate(tile_rows * row_bytes), arena.allocate<float>(visit_rows * kPageTokens),
                        arena.allocate(visit_rows * row_bytes)});
  }
  // Only a task with over a share of the work is split, into fewer than twice as many pieces as it has shares.
  for (int i = 0; i < (1 + 2 * kTasksPerThread) * pool.threads(); ++i) {
    partials_.push_back(
        {arena.allocate<float>(tile_rows * shape_.head_dim), arena.allocate<RunningSoftmax>(tile_rows)});
  }
}

void Attention::run(int layer, const host::Slots& slots, const host::Floats& heads, const host::Integers* blocks,
                    const host::Floats& out) {
  const std::vector<host::Run> tiles = slots.tiles(tile_tokens_);
  const auto blocks_seen = [&](const host::Run& tile) {
    const int all = divide_up(tile.first_position + tile.rows, kPageTokens);
    return blocks == nullptr ? all : std::min(all, blocks->cols / shape_.kv_heads);
  };
  int64_t work = 0;
  for (const host::Run& tile : tiles) work += int64_t{tile.rows} * blocks_seen(tile) * shape_.kv_heads;
  const int64_t share = divide_up(work, int64_t{kTasksPerThread} * pool_.threads());

  // Split tasks come first, so that their numbers index their partial results.
  tasks_.clear();
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    for (const host::Run& tile : tiles) {
      const int seen = blocks_seen(tile);
      const int splits = std::clamp(static_cast<int>(divide_up(int64_t{tile.rows} * seen, share)), 1,
                                    std::max(1, seen / kMinVisitsPerSplit));
      for (int split = 0; split < splits; ++split) tasks_.push_back({layer, tile, kv_head, split, splits});
    }
  }
  const auto whole = std::ranges::stable_partition(tasks_, [](const Task& task) { return task.splits > 1; });
  const std::span split_partials = std::span(partials_).subspan(pool_.threads());

  pool_.run(static_cast<int>(tasks_.size()), [&](int index, int thread) {
    const Task& task = tasks_[index];
    const Partial& partial = task.splits > 1 ? split_partials[index] : partials_[thread];
    plan_visits(task, blocks, scratch_[thread].visits);
    compute(task, heads, scratch_[thread], partial);
    if (task.splits == 1) merge(task, {&partial, 1}, out);
  });
  pool_.run(static_cast<int>(whole.begin() - tasks_.begin()), [&](int index, int) {
    const Task& task = tasks_[index];
    if (task.split == 0) merge(task, split_partials.subspan(index, task.splits), out);
  });
}

void Attention::plan_visits(const Task& task, const host::Integers* blocks, std::vector<Visit>& visits) const {
  const host::Run& tile = task.tile;
  visits.clear();
  if (blocks == nullptr) {
    const int count = divide_up(tile.first_position + tile.rows, kPageTokens);
    for (int block = count * task.split / task.splits; block < count * (task.split + 1) / task.splits; ++block) {
      for (int token = std::max(0, block * kPageTokens - tile.first_position); token < tile.rows;
           token += visit_tokens_) {
        visits.push_back({block, token, std::min(visit_tokens_, tile.rows - token)});
      }
    }
    return;
  }

  const int per_head = blocks->cols / shape_.kv_heads;
  for (int token = 0; token < tile.rows; ++token) {
    const int* chosen = blocks->row(tile.first_row + token) + ptrdiff_t{task.kv_head} * per_head;
    for (int i = per_head * task.split / task.splits; i < per_head * (task.split + 1) / task.splits; ++i) {
      if (chosen[i] != kNoBlock) visits.push_back({chosen[i], token, 1});
    }
  }
  std::ranges::sort(visits, {}, [](const Visit& visit) { return std::pair(visit.block, visit.first_token); });
  size_t kept = 0;
  for (const Visit& next : visits) {
    Visit& last = visits[kept == 0 ? 0 : kept - 1];
    if (kept > 0 && last.block == next.block && last.first_token + last.tokens == next.first_token &&
        last.tokens < visit_tokens_) {
      ++last.tokens;
    } else {
      visits[kept++] = next;
    }
  }
  visits.resize(kept);
}

void Attention::compute(const Task& task, const host::Floats& heads, Scratch& scratch, const Partial& partial) const {
  const int dim = shape_.head_dim;
  const int rows = task.tile.rows * group_size_;
  const float scale = std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(dim)) *
                      cache_.layout().scale(task.layer, CachePart::kKey);
  for (int row = 0; row < rows; ++row) {
    const ptrdiff_t head = task.kv_head * group_size_ + row % group_size_;
    kernels_.to_operands(heads.row(task.tile.first_row + row / group_size_) + head * dim, dim, scale,
                         scratch.queries + row * kernels_.tile.operand_row_bytes());
  }
  std::fill_n(partial.outputs, rows * dim, 0);
  std::fill_n(partial.states, rows, RunningSoftmax{-INFINITY, 0});
  const std::vector<Visit>& visits = scratch.visits;
  for (size_t i = 0; i < visits.size(); ++i) {
    visit(task, visits[i], visits[std::min(i + 1, visits.size() - 1)].block, scratch, partial);
  }
}

void Attention::visit(const Task& task, const Visit& visit, int next_block, const Scratch& scratch,
                      const Partial& partial) const {
  const auto block = [&](int number, CachePart part) {
    return cache_.block(task.tile.slot->pages[number], task.layer, part, task.kv_head);
  };
  const auto visible = [&](int token) {
    return std::min(kPageTokens, task.tile.first_position + visit.first_token + token + 1 - visit.block * kPageTokens);
  };
  const size_t dim = shape_.head_dim;
  const size_t row_bytes = kernels_.tile.operand_row_bytes();
  const size_t first_row = size_t{1} * visit.first_token * group_size_;
  const int rows = visit.tokens * group_size_;
  const int tokens = visible(visit.tokens - 1);
  const uint8_t* values = block(visit.block, CachePart::kValue);
  float* outputs = partial.outputs + first_row * dim;

  cache_.score(CachePart::kKey, block(visit.block, CachePart::kKey), tokens, scratch.queries + first_row * row_bytes,
               rows, scratch.scores, values);
  size_t row = 0;
  for (int token = 0; token < visit.tokens; ++token) {
    for (int head = 0; head < group_size_; ++head, ++row) {
      kernels_.softmax_page(scratch.scores + row * kPageTokens, visible(token), partial.states[first_row + row],
                            outputs + row * dim, shape_.head_dim, scratch.weights + row * row_bytes);
    }
  }
  cache_.add_values(values, tokens, scratch.weights, rows, outputs, block(next_block, CachePart::kKey));
}

void Attention::merge(const Task& task, std::span<const Partial> partials, const host::Floats& out) const {
  const int dim = shape_.head_dim;
  const float value_scale = cache_.layout().scale(task.layer, CachePart::kValue);
  for (int row = 0; row < task.tile.rows * group_size_; ++row) {
    float maximum = -INFINITY;
    for (const Partial& partial : partials) maximum = std::max(maximum, partial.states[row].maximum);
    const auto weight = [&](const Partial& partial) { return std::exp2(partial.states[row].maximum - maximum); };
    float sum = 0;
    for (const Partial& partial : partials) sum += partial.states[row].sum * weight(partial);

    const ptrdiff_t head = task.kv_head * group_size_ + row % group_size_;
    float* target = out.row(task.tile.first_row + row / group_size_) + head * dim;
    for (const Partial& partial : partials) {
      kernels_.scale_into(partial.outputs + ptrdiff_t{row} * dim, dim, weight(partial) / sum * value_scale, target,
                          &partial != partials.data());
    }
  }
}

}  // namespace dunlin::cpu
