#pragma once

#include <cfloat>

#include "backend/cuda/attention/attend_call.h"
#include "backend/cuda/hardware/mma.cuh"
#include "backend/cuda/hardware/widening.cuh"
#include "backend/cuda/warp.cuh"

// A warp's softmax over 16 rows of scores, laid out as mma() leaves them: a lane holds parts of two rows.
namespace dunlin::cuda {

// An FP8 cache is widened to F16, which takes one instruction a pair, and then queries and weights are F16 too.
template <int kHeadDim, bool kIsFp8>
struct KvType {
  static constexpr int kDim = kHeadDim;
  static constexpr bool kFp8 = kIsFp8;
  static constexpr Half kHalf = kFp8 ? Half::kF16 : Half::kBf16;
  static constexpr int kValueBytes = kFp8 ? 1 : 2;
  static constexpr int kRowBytes = kDim * kValueBytes;
  static constexpr int kBlockBytes = kPageTokens * kRowBytes;

  static DUNLIN_DEVICE uint32_t pair(float first, float second) {
    return kFp8 ? f16_pair(first, second) : bf16_pair(first, second);
  }

  static DUNLIN_DEVICE float2 floats(uint32_t pair) {
    if (kFp8) return {f16_to_float(static_cast<uint16_t>(pair)), f16_to_float(static_cast<uint16_t>(pair >> 16))};
    return {float_of(pair << 16), float_of(pair & 0xFFFF0000)};
  }
};

template <class Function>
void with_kv_type(const LayerCache& cache, Function function) {
  const bool fp8 = cache.kv_format == CacheFormat::kFp8;
  if (cache.shape.head_dim == 128) return fp8 ? function(KvType<128, true>{}) : function(KvType<128, false>{});
  return fp8 ? function(KvType<64, true>{}) : function(KvType<64, false>{});
}

DUNLIN_DEVICE uint32_t widen_low(uint32_t codes) { return e4m3_to_f16_pair(static_cast<uint16_t>(codes)); }
DUNLIN_DEVICE uint32_t widen_high(uint32_t codes) { return upper_e4m3_to_f16_pair(codes); }

DUNLIN_DEVICE uint4 widen(uint2 codes) {
  return {widen_low(codes.x), widen_high(codes.x), widen_low(codes.y), widen_high(codes.y)};
}
DUNLIN_DEVICE uint4 widen(uint4 wide) { return wide; }

DUNLIN_DEVICE int fragment_row(int half) { return lane_index() / 4 + 8 * half; }
DUNLIN_DEVICE int fragment_column() { return lane_index() % 4 * 2; }

// Hides the columns after each row's last.
template <int kTiles>
DUNLIN_DEVICE void mask_scores(Sums (&scores)[kTiles], int upper_last, int lower_last) {
  const int last[2] = {upper_last - fragment_column(), lower_last - fragment_column()};
  DUNLIN_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    DUNLIN_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (8 * tile + i % 2 > last[i / 2]) scores[tile][i] = -INFINITY;
    }
  }
}

struct Softmax {
  // Takes in more scores, and gives their weights as the left side of a product.
  template <class Kv, int kTiles>
  DUNLIN_DEVICE void weigh(const Sums (&scores)[kTiles], float scale, Fragment (&weights)[kTiles / 2]) {
    DUNLIN_UNROLL
    for (int half = 0; half < 2; ++half) {
      float largest[2] = {scores[0][2 * half], scores[0][2 * half + 1]};
      DUNLIN_UNROLL
      for (int i = 2; i < 2 * kTiles; ++i) largest[i % 2] = fmaxf(largest[i % 2], scores[i / 2][2 * half + i % 2]);
      const float raised = fmaxf(max[half], max_over_lanes<4>(fmaxf(largest[0], largest[1])) * scale);
      shrink[half] = fast_exp2(max[half] - raised);
      max[half] = raised;
      lane_sum[half] *= shrink[half];
    }
    DUNLIN_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      DUNLIN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float first = fast_exp2(fmaf(scores[tile][2 * half], scale, -max[half]));
        const float second = fast_exp2(fmaf(scores[tile][2 * half + 1], scale, -max[half]));
        lane_sum[half] += first + second;
        weights[tile / 2][tile % 2 * 2 + half] = Kv::pair(first, second);
      }
    }
  }

  // Brings what was summed before the last weigh() to the new maxima, which soon stop rising.
  template <int kTiles>
  DUNLIN_DEVICE void rescale(Sums (&sums)[kTiles]) const {
    if (ballot(shrink[0] != 1 || shrink[1] != 1) == 0) return;
    DUNLIN_UNROLL
    for (Sums& tile : sums) {
      DUNLIN_UNROLL
      for (int i = 0; i < 4; ++i) tile[i] *= shrink[i / 2];
    }
  }

  DUNLIN_DEVICE PartTotals totals(int half) const { return {max[half], sum_over_lanes<4>(lane_sum[half])}; }

  float max[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a row with nothing visible yet has weights of 0
  float lane_sum[2] = {};
  float shrink[2] = {};
};

}  // namespace dunlin::cuda
