#include "backend/cpu/block_selection.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"

namespace dunlin::cpu {
namespace {

constexpr int kTileQueries = 96;
constexpr int kTasksPerThread = 4;
constexpr int kMinBlocksPerSplit = 8;

int scored_places(const BlockSelection& rule) { return rule.top_blocks - rule.initial_blocks - rule.local_blocks; }

// The blocks from rule.initial_blocks up to this one compete for a token's places. While all fit, none is scored.
int end_of_contest(int position, const BlockSelection& rule) {
  const int blocks = position / kPageTokens + 1;
  return blocks > rule.top_blocks && scored_places(rule) > 0 ? blocks - rule.local_blocks : rule.initial_blocks;
}

}  // namespace

BlockSelector::BlockSelector(const Kernels& kernels, const PagedCache& cache, host::Arena& arena,
                             host::ThreadPool& pool)
    : kernels_(kernels),
      cache_(cache),
      pool_(pool),
      shape_(cache.layout().shape()),
      tile_tokens_(std::max(1, kTileQueries / shape_.kv_heads)) {
  const size_t queries = size_t{1} * tile_tokens_ * shape_.kv_heads;
  for (int thread = 0; thread < pool.threads(); ++thread) {
    scratch_.push_back(
        {arena.allocate(queries * kernels.tile.operand_row_bytes()), arena.allocate<float>(queries * kPageTokens)});
  }
}

void BlockSelector::run(int layer, const host::Slots& slots, const host::Floats& heads, const BlockSelection& rule,
                        const host::Integers& blocks) {
  const std::vector<host::Run> tiles = slots.tiles(tile_tokens_);
  const auto contestants = [&](const host::Run& tile) {
    return end_of_contest(tile.first_position + tile.rows - 1, rule) - rule.initial_blocks;
  };
  int64_t work = 0;
  for (const host::Run& tile : tiles) work += contestants(tile);
  const auto share = std::max<int64_t>(kMinBlocksPerSplit, divide_up(work, int64_t{kTasksPerThread} * pool_.threads()));

  tasks_.clear();
  size_t lists = 0;
  for (const host::Run& tile : tiles) {
    const int count = contestants(tile);
    const int splits = std::max(1, static_cast<int>(divide_up<int64_t>(count, share)));
    const auto boundary = [&](int split) { return rule.initial_blocks + count * split / splits; };
    for (int split = 0; split < splits; ++split, lists += size_t{1} * tile.rows * shape_.kv_heads) {
      tasks_.push_back({tile, boundary(split), boundary(split + 1), lists, split == 0 ? splits : 0});
    }
  }
  best_.assign(lists * scored_places(rule), {-INFINITY, kNoBlock});

  const int tasks = static_cast<int>(tasks_.size());
  pool_.run(work > 0 ? tasks : 0,
            [&](int task, int thread) { scan(layer, tasks_[task], heads, rule, scratch_[thread]); });
  pool_.run(tasks, [&](int task, int) {
    if (tasks_[task].splits > 0) write(std::span(tasks_).subspan(task, tasks_[task].splits), rule, blocks);
  });
}

void BlockSelector::scan(int layer, const Task& task, const host::Floats& heads, const BlockSelection& rule,
                         const Scratch& scratch) {
  const host::Run& tile = task.tile;
  const int queries = tile.rows * shape_.kv_heads;
  for (int query = 0; query < queries; ++query) {
    const int column = HeadColumns(shape_).index_query + query % shape_.kv_heads * shape_.head_dim;
    kernels_.to_operands(heads.row(tile.first_row + query / shape_.kv_heads) + column, shape_.head_dim, 1,
                         scratch.queries + query * kernels_.tile.operand_row_bytes());
  }
  const auto keys = [&](int block) { return cache_.block(tile.slot->pages[block], layer, CachePart::kIndexKey, 0); };
  for (int block = task.first_block; block < task.end_block; ++block) {
    cache_.score(CachePart::kIndexKey, keys(block), kPageTokens, scratch.queries, queries, scratch.scores,
                 keys(block + 1));
    for (int token = 0; token < tile.rows; ++token) {
      if (block >= end_of_contest(tile.first_position + token, rule)) continue;
      for (int query = token * shape_.kv_heads; query < (token + 1) * shape_.kv_heads; ++query) {
        const float score = kernels_.logit_math.maximum(scratch.scores + ptrdiff_t{query} * kPageTokens, kPageTokens);
        offer(list(task, query, rule), {score, block});
      }
    }
  }
}

// Blocks are offered in rising order, so a tie leaves the lower one ahead.
void BlockSelector::offer(std::span<Candidate> best, Candidate candidate) {
  size_t place = best.size();
  for (; place > 0 && candidate.score > best[place - 1].score; --place) {
    if (place < best.size()) best[place] = best[place - 1];
  }
  if (place < best.size()) best[place] = candidate;
}

void BlockSelector::write(std::span<const Task> splits, const BlockSelection& rule, const host::Integers& blocks) {
  const host::Run& tile = splits.front().tile;
  for (int query = 0; query < tile.rows * shape_.kv_heads; ++query) {
    const std::span best = list(splits.front(), query, rule);
    for (const Task& split : splits.subspan(1)) {
      for (const Candidate& candidate : list(split, query, rule)) offer(best, candidate);
    }
    const int token = query / shape_.kv_heads;
    const int count = (tile.first_position + token) / kPageTokens + 1;
    int* const first = blocks.row(tile.first_row + token) + ptrdiff_t{query % shape_.kv_heads} * rule.top_blocks;
    int* next = first;
    const int leading = count <= rule.top_blocks ? count : rule.initial_blocks;
    for (int block = 0; block < leading; ++block) *next++ = block;
    if (count > rule.top_blocks) {
      for (const Candidate& candidate : best) {
        if (candidate.block != kNoBlock) *next++ = candidate.block;
      }
      for (int block = count - rule.local_blocks; block < count; ++block) *next++ = block;
    }
    std::sort(first, next);
    std::fill(next, first + rule.top_blocks, kNoBlock);
  }
}

std::span<BlockSelector::Candidate> BlockSelector::list(const Task& task, int query, const BlockSelection& rule) {
  const size_t places = scored_places(rule);
  return std::span(best_).subspan((task.first_list + query) * places, places);
}

}  // namespace dunlin::cpu
