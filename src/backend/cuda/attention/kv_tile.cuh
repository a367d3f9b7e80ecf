#pragma once

#include <type_traits>

#include "backend/cuda/attention/kv_block.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/hardware/wgmma.cuh"

// A block of keys or of values in shared memory, and the products with it. A tile is 16-bit and swizzled as wgmma()
// wants it: a line for each token, in panels of 64 channels.
namespace dunlin::cuda {

constexpr int kLineBytes = 128;
constexpr int kScoreTiles = kPageTokens / 8;

template <class Kv, int kLines = kPageTokens>
struct Tile {
  static constexpr int kPanelBytes = kLines * kLineBytes;

  // A piece is eight channels.
  static DUNLIN_DEVICE int offset(int line, int piece) {
    return piece / 8 * kPanelBytes + line * kLineBytes + ((piece ^ line) & 7) * 16;
  }

  // From the offset of one of a line's first two pieces, that of the piece 16 x `step` channels on.
  static DUNLIN_DEVICE int stepped(int offset, int step) { return (offset ^ step % 4 * 32) + step / 4 * kPanelBytes; }

  // For a product over channels: what to add to a descriptor to reach the 16 of this step.
  static DUNLIN_DEVICE int descriptor_step(int step) { return (step / 4 * kPanelBytes + step % 4 * 32) / 16; }

  uint8_t bytes[Kv::kDim / 64 * kPanelBytes];
};

// How `kThreads` threads share the tokens of a block: each has a piece of every kStride-th.
template <class Kv, int kThreads>
struct TileShare {
  using Piece = std::conditional_t<Kv::kFp8, uint2, uint4>;
  static constexpr unsigned kTokenPieces = Kv::kDim / 8;
  static constexpr int kStride = kThreads / kTokenPieces;
  static constexpr int kCount = kPageTokens / kStride;
  static_assert(kStride % 8 == 0, "all of a thread's lines have the same swizzle");

  static DUNLIN_DEVICE int first_token() { return thread_index() / kTokenPieces % kStride; }
  static DUNLIN_DEVICE int piece() { return thread_index() % kTokenPieces; }

  // Tokens past the last become zeros, whatever the page holds.
  static DUNLIN_DEVICE bool present(int i, int tokens) { return i * kStride < tokens - first_token(); }
  static DUNLIN_DEVICE const Piece* source(const uint8_t* block, int i) {
    return reinterpret_cast<const Piece*>(block) + kv_offset(Kv::kDim, first_token(), 8 * piece()) / 8 +
           kv_offset(Kv::kDim, i * kStride, 0) / 8;
  }
  static DUNLIN_DEVICE uint4* target(Tile<Kv>& tile, int i) {
    return reinterpret_cast<uint4*>(&tile.bytes[Tile<Kv>::offset(first_token(), piece()) + i * kStride * kLineBytes]);
  }
};

// A block on its way from the cache to a tile, in registers.
template <class Kv, int kThreads>
class StagedBlock {
 public:
  DUNLIN_DEVICE void load(const uint8_t* block, int tokens) {
    DUNLIN_UNROLL
    for (int i = 0; i < Share::kCount; ++i) {
      pieces_[i] = Share::present(i, tokens) ? load_fresh(Share::source(block, i)) : typename Share::Piece{};
    }
  }

  DUNLIN_DEVICE void store(Tile<Kv>& tile) const {
    DUNLIN_UNROLL
    for (int i = 0; i < Share::kCount; ++i) *Share::target(tile, i) = widen(pieces_[i]);
  }

 private:
  using Share = TileShare<Kv, kThreads>;
  typename Share::Piece pieces_[Share::kCount];
};

// A warp's 16 queries, as the fragments of each lane.
template <class Kv>
using QueryFragments = uint4[Kv::kDim / 16][kWarpSize];

// 16 channels of the two queries that this lane has a part in.
template <class Kv>
DUNLIN_DEVICE uint4 load_query_fragment(const float* upper, const float* lower, int step) {
  Fragment words;
  DUNLIN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int channel = 16 * step + i / 2 * 8 + fragment_column();
    const float2 values = *reinterpret_cast<const float2*>((i % 2 == 0 ? upper : lower) + channel);
    words[i] = Kv::pair(values.x, values.y);
  }
  return {words[0], words[1], words[2], words[3]};
}

template <class Registers, int kCount>
DUNLIN_DEVICE void pin_all(Registers (&registers)[kCount]) {
  DUNLIN_UNROLL
  for (Registers& some : registers) pin_registers(some);
}

template <int kCount>
DUNLIN_DEVICE void finish_wgmma(Sums (&sums)[kCount]) {
  commit_wgmma();
  wait_for_wgmma<0>();
  pin_all(sums);
}

// scores = queries x keys. With `kWgmma` a warpgroup calls these together.
template <class Kv, bool kWgmma>
DUNLIN_DEVICE void score_tile(Sums (&scores)[kScoreTiles], const QueryFragments<Kv>& fragments, const Tile<Kv>& keys) {
  const auto fragment = [&](int step) -> Fragment {
    const uint4 words = fragments[step][lane_index()];
    return {words.x, words.y, words.z, words.w};
  };
  if constexpr (kWgmma) {
    Fragment queries[Kv::kDim / 16];
    DUNLIN_UNROLL
    for (int step = 0; step < Kv::kDim / 16; ++step) queries[step] = fragment(step);
    const uint64_t tile = swizzled_tile(keys.bytes);
    pin_all(queries);
    begin_wgmma();
    DUNLIN_UNROLL
    for (int step = 0; step < Kv::kDim / 16; ++step) {
      wgmma<kPageTokens, Kv::kHalf>(scores, queries[step], tile + Tile<Kv>::descriptor_step(step), step > 0);
    }
    finish_wgmma(scores);
  } else {
    DUNLIN_UNROLL
    for (Sums& tile : scores) tile = {};
    const int first = Tile<Kv>::offset(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2);
    DUNLIN_UNROLL
    for (int step = 0; step < Kv::kDim / 16; ++step) {
      const Fragment query = fragment(step);
      const int offset = Tile<Kv>::stepped(first, step);
      DUNLIN_UNROLL
      for (int tile = 0; tile < kScoreTiles; tile += 2) {
        const Fragment words = load_matrices(&keys.bytes[offset + 8 * tile * kLineBytes]);
        mma<Kv::kHalf>(scores[tile], query, words[0], words[1]);
        mma<Kv::kHalf>(scores[tile + 1], query, words[2], words[3]);
      }
    }
  }
}

// sums += weights x values; or, without `kAdd`, sums = weights x values. The sums may be those of a single panel.
template <class Kv, bool kWgmma, bool kAdd = true, int kTiles>
DUNLIN_DEVICE void add_tile(Sums (&sums)[kTiles], Fragment (&weights)[kScoreTiles / 2], const Tile<Kv>& values,
                            int panel = 0) {
  const uint8_t* bytes = &values.bytes[panel * Tile<Kv>::kPanelBytes];
  if constexpr (kWgmma) {
    const uint64_t tile = swizzled_tile(bytes, 8 * kLineBytes, Tile<Kv>::kPanelBytes);
    pin_all(weights);
    if (kAdd) pin_all(sums);
    begin_wgmma();
    DUNLIN_UNROLL
    for (int step = 0; step < kScoreTiles / 2; ++step) {
      wgmma<8 * kTiles, Kv::kHalf, true>(sums, weights[step], tile + static_cast<uint64_t>(step) * kLineBytes,
                                         kAdd || step > 0);
    }
    finish_wgmma(sums);
  } else {
    DUNLIN_UNROLL
    for (Sums& tile : sums) tile = kAdd ? tile : Sums{};
    const int first = Tile<Kv>::offset(lane_index() % 16, lane_index() / 16);
    DUNLIN_UNROLL
    for (int step = 0; step < kScoreTiles / 2; ++step) {
      DUNLIN_UNROLL
      for (int tile = 0; tile < kTiles; tile += 2) {
        const int offset = Tile<Kv>::stepped(first, tile / 2);
        const Fragment words = load_matrices<true>(&bytes[offset + 16 * step * kLineBytes]);
        mma<Kv::kHalf>(sums[tile], weights[step], words[0], words[1]);
        mma<Kv::kHalf>(sums[tile + 1], weights[step], words[2], words[3]);
      }
    }
  }
}

}  // namespace dunlin::cuda
