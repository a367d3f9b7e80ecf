#pragma once

#include "backend/cuda/attention/kv_block.cuh"
#include "backend/cuda/attention/softmax.cuh"

// A few tokens' keys or values in shared memory, still in the cache's format, and one warp's products with them.
namespace dunlin::cuda {

constexpr int kSliceTokens = 16;

// Rows are padded, here and below, to avoid bank conflicts.
template <class Kv>
using Slice = uint8_t[kSliceTokens][Kv::kRowBytes + 16];

template <class Kv>
struct WarpResult {
  float sums[kUnitHeads][Kv::kDim + 8];
  PartTotals totals[kUnitHeads];
};

// Tokens that are not present become zeros, whatever the page holds.
template <class Kv>
DUNLIN_DEVICE void copy_slice(Slice<Kv>& slice, const uint8_t* first_token, int present) {
  constexpr int kRowLanes = Kv::kRowBytes / 16;
  const int byte = lane_index() % kRowLanes * 16;
  DUNLIN_UNROLL
  for (int first = 0; first < kSliceTokens; first += kWarpSize / kRowLanes) {
    const int token = first + lane_index() / kRowLanes;
    copy_async(&slice[token][byte], first_token + (kv_offset(Kv::kDim, token, 0) * Kv::kValueBytes + byte),
               token < present);
  }
}

// From FP8 keys lane t gets channels 4t to 4t + 3 of each 16, so the queries are stored to match.
template <class Kv>
DUNLIN_DEVICE void store_query_channels(uint32_t* head, int channel, float4 values) {
  const int word = Kv::kFp8 ? channel / 16 * 8 + channel / 4 % 4 : channel / 2;
  head[word] = Kv::pair(values.x, values.y);
  head[word + (Kv::kFp8 ? 4 : 1)] = Kv::pair(values.z, values.w);
}

template <class Kv>
DUNLIN_DEVICE void score_slice(Sums (&scores)[2], const Fragment (&queries)[Kv::kDim / 16], const Slice<Kv>& keys) {
  Sums odd[2] = {};  // halves the chains of dependent products
  const uint8_t* row = &keys[lane_index() % 16][lane_index() / 16 * 16];
  DUNLIN_UNROLL
  for (int i = 0; i < Kv::kRowBytes / 32; ++i, row += 32) {
    const Fragment words = load_matrices(row);
    DUNLIN_UNROLL
    for (int tile = 0; tile < 2; ++tile) {
      if constexpr (Kv::kFp8) {
        mma<Kv::kHalf>(scores[tile], queries[2 * i], widen_low(words[tile]), widen_high(words[tile]));
        mma<Kv::kHalf>(odd[tile], queries[2 * i + 1], widen_low(words[tile + 2]), widen_high(words[tile + 2]));
      } else {
        mma<Kv::kHalf>(i % 2 == 0 ? scores[tile] : odd[tile], queries[i], words[tile], words[tile + 2]);
      }
    }
  }
  DUNLIN_UNROLL
  for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] += odd[i / 4][i % 4];
}

// With FP8 values, two neighbouring tiles of sums hold the even and the odd ones of 16 channels.
template <class Kv>
DUNLIN_DEVICE void add_slice(Sums (&sums)[Kv::kDim / 8], const Fragment& weights, const Slice<Kv>& values) {
  const uint8_t* row = &values[lane_index() % 16][lane_index() / 16 * 16];
  DUNLIN_UNROLL
  for (int i = 0; i < Kv::kRowBytes / 32; ++i, row += 32) {
    const Fragment words = load_matrices<true>(row);
    DUNLIN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int word = 2 * half;
      if constexpr (Kv::kFp8) {
        const uint32_t early = pick_bytes(words[word], 0, 0x3120);
        const uint32_t late = pick_bytes(words[word + 1], 0, 0x3120);
        mma<Kv::kHalf>(sums[4 * i + 2 * half], weights, widen_low(early), widen_low(late));
        mma<Kv::kHalf>(sums[4 * i + 2 * half + 1], weights, widen_high(early), widen_high(late));
      } else {
        mma<Kv::kHalf>(sums[2 * i + half], weights, words[word], words[word + 1]);
      }
    }
  }
}

template <class Kv>
DUNLIN_DEVICE void store_result(WarpResult<Kv>& result, const Sums (&sums)[Kv::kDim / 8], const Softmax& softmax) {
  DUNLIN_UNROLL
  for (int half = 0; half < 2; ++half) {
    const PartTotals totals = softmax.totals(half);
    if (fragment_column() == 0) result.totals[fragment_row(half)] = totals;
    float* row = result.sums[fragment_row(half)];
    DUNLIN_UNROLL
    for (int tile = 0; tile < Kv::kDim / 8; ++tile) {
      if constexpr (Kv::kFp8) {
        *reinterpret_cast<float2*>(&row[tile / 2 * 16 + 2 * fragment_column() + tile % 2 * 2]) = {
            sums[tile / 2 * 2][2 * half + tile % 2], sums[tile / 2 * 2 + 1][2 * half + tile % 2]};
      } else {
        *reinterpret_cast<float2*>(&row[8 * tile + fragment_column()]) = {sums[tile][2 * half],
                                                                          sums[tile][2 * half + 1]};
      }
    }
  }
}

}  // namespace dunlin::cuda
