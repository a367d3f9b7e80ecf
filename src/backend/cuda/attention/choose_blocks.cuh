#pragma once

#include <algorithm>
#include <array>

#include "backend/cuda/attention/selection.h"
#include "backend/cuda/hardware/copies.cuh"
#include "backend/cuda/warp.cuh"

// The exact choice of one query's blocks, by one warp.
namespace dunlin::cuda {

constexpr int kOpenPlace = -2;

// An entry of a row's list, or kOpenPlace where the scores decide it.
DUNLIN_DEVICE int entry_without_scores(const Selection& selection, RowPlace place, int entry) {
  const BlockSelection& rule = selection.rule;
  const int seen = place.slot == kNoSlot ? 0 : place.position / kPageTokens + 1;
  if (seen <= rule.top_blocks) return entry < seen ? entry : kNoBlock;
  if (entry < rule.initial_blocks) return entry;
  return entry < rule.top_blocks - rule.local_blocks ? kOpenPlace : seen - rule.top_blocks + entry;
}

constexpr int kScoresPerLane = 32;
constexpr int kChunkScores = kScoresPerLane * kWarpSize;
constexpr int kShortlistLength = 2 * kMostTopBlocks;

// Score i of a lane is that of the chunk's block 32i + lane. Zero is below every score.
using Chunk = std::array<uint32_t, kScoresPerLane>;

struct ChoiceMemory {
  uint4 chunk[kScoresPerLane / 4][kWarpSize];
  uint64_t lists[2][kShortlistLength];
};

// The blocks that may still be chosen. An entry is the score above the block's complement, so that no two are equal
// and the lower block wins a tie.
class Shortlist {
 public:
  DUNLIN_DEVICE Shortlist(ChoiceMemory& memory, int places) : memory_(memory), places_(places) {}

  // At most one block from each lane.
  DUNLIN_DEVICE void add(bool present, uint32_t score, uint32_t block) {
    const uint32_t lanes = ballot(present);
    if (present) entries()[length_ + count_bits(lanes & ((1U << lane_index()) - 1))] = uint64_t{score} << 32 | ~block;
    length_ += count_bits(lanes);
  }

  DUNLIN_DEVICE bool full() const { return length_ + kWarpSize > kShortlistLength; }

  // Keeps the best of at least `places` entries, and returns the worst of their scores.
  DUNLIN_DEVICE uint32_t prune() {
    uint64_t* kept = memory_.lists[1 - side_];
    sync_warp();
    for_each_ranked([](uint64_t entry) { return entry; }, [&](int rank, uint64_t entry) { kept[rank] = entry; });
    side_ = 1 - side_;
    length_ = places_;
    sync_warp();
    return kept[places_ - 1] >> 32;
  }

  DUNLIN_DEVICE void write_in_rising_order(int* blocks) const {
    for_each_ranked([](uint64_t entry) { return static_cast<uint32_t>(entry); },
                    [&](int rank, uint32_t complement) { blocks[rank] = static_cast<int>(~complement); });
    sync_warp();
  }

 private:
  DUNLIN_DEVICE uint64_t* entries() const { return memory_.lists[side_]; }

  // Gives each entry to one lane, with the number of entries whose key is larger.
  template <class Key, class Body>
  DUNLIN_DEVICE void for_each_ranked(const Key& key_of, const Body& body) const {
    const uint64_t* list = entries();
    DUNLIN_NO_UNROLL
    for (int index = lane_index(); index < length_; index += kWarpSize) {
      const auto key = key_of(list[index]);
      int rank = 0;
      for (int other = 0; other < length_; ++other) rank += key_of(list[other]) > key ? 1 : 0;
      body(rank, key);
    }
  }

  ChoiceMemory& memory_;
  int places_;
  int side_ = 0;
  int length_ = 0;
};

// A score that at least `places` lanes reach with their best. Few more than that many scores of the chunk do.
DUNLIN_DEVICE uint32_t reached_by_enough(const Chunk& chunk, int places) {
  if (places > kWarpSize) return 0;
  uint32_t best = 0;
  DUNLIN_UNROLL
  for (const uint32_t score : chunk) best = std::max(best, score);
  uint32_t better = 0;
  DUNLIN_UNROLL
  for (int lane = 0; lane < kWarpSize; ++lane) better |= shuffle(best, lane) > best ? 1U << lane : 0;
  return warp_min(count_bits(better) < places ? best : ~0U);
}

DUNLIN_DEVICE Chunk load_chunk(const uint32_t* scores, int count) {
  const uint32_t* own = scores + lane_index();
  Chunk chunk;
  DUNLIN_UNROLL
  for (int i = 0; i < kScoresPerLane; ++i) {
    chunk[i] = i * kWarpSize < count - lane_index() ? load_fresh(own + ptrdiff_t{i} * kWarpSize) : 0;
  }
  return chunk;
}

// Fills the open places of a query that has contestants.
DUNLIN_DEVICE void choose_by_scores(const Selection& selection, int query, int contestants, ChoiceMemory& memory) {
  const int first_block = selection.rule.initial_blocks;
  const uint32_t* scores = selection.scores.row(query) + first_block;
  const int lane = lane_index();
  Shortlist list(memory, selection.open_places());
  uint32_t to_beat = 0;
  Chunk chunk = load_chunk(scores, contestants);
  DUNLIN_NO_UNROLL
  for (int first = 0; first < contestants; first += kChunkScores) {
    const uint32_t least = std::max(to_beat + 1, reached_by_enough(chunk, selection.open_places()));
    uint32_t hopefuls = 0;
    DUNLIN_UNROLL
    for (int i = 0; i < kScoresPerLane; ++i) hopefuls |= chunk[i] >= least ? 1U << i : 0;
    DUNLIN_UNROLL
    for (int i = 0; i < kScoresPerLane; i += 4) {
      memory.chunk[i / 4][lane] = {chunk[i], chunk[i + 1], chunk[i + 2], chunk[i + 3]};
    }
    if (const int next = first + kChunkScores; next < contestants)
      chunk = load_chunk(scores + next, contestants - next);

    DUNLIN_NO_UNROLL
    for (bool more = ballot(hopefuls != 0) != 0; more;) {
      const int i = kScoresPerLane - 1 - leading_zeros(hopefuls | 1);
      const uint32_t score = reinterpret_cast<const uint32_t*>(&memory.chunk[i / 4][lane])[i % 4];
      list.add(hopefuls != 0, score, first_block + first + i * kWarpSize + lane);
      hopefuls &= ~(1U << i);
      more = ballot(hopefuls != 0) != 0;
      if (!more || list.full()) to_beat = list.prune();
    }
  }
  list.write_in_rising_order(selection.list_of(query) + first_block);
}

}  // namespace dunlin::cuda
