#pragma once

#include <bit>
#include <cmath>

#include "backend/cuda/hardware/arrivals.cuh"
#include "backend/cuda/hardware/copies.cuh"
#include "backend/cuda/sampling/kernels.h"
#include "backend/cuda/warp.cuh"

// How the blocks of a sampling pass read a row, and bring their results together.
namespace dunlin::cuda::sampling {

constexpr int kThreads = kBlockGroups * kWarpSize;
constexpr int kLaneTokens = kGroupTokens / kWarpSize;

DUNLIN_DEVICE int own_row() { return block_index().x; }
DUNLIN_DEVICE int group_count(const SamplingPass& pass) { return divide_up(pass.logits.cols, kGroupTokens); }
DUNLIN_DEVICE int first_own_group() { return block_index().y * kBlockGroups + warp_index(); }

// Calls body(group) with the whole warp, for each of the warp's groups.
template <class Body>
DUNLIN_DEVICE void for_own_groups(const SamplingPass& pass, const Body& body) {
  const int step = pass.blocks_per_row * kBlockGroups;
  for (int group = first_own_group(); group < group_count(pass); group += step) body(group);
}

// A lane's neighbouring tokens. Past the vocabulary, logits are minus infinity.
struct LaneTokens {
  TokenId first;
  float values[kLaneTokens];
};

DUNLIN_DEVICE LaneTokens raw_logits(const SamplingPass& pass, int group) {
  const TokenId first = group * kGroupTokens + lane_index() * kLaneTokens;
  const auto* place = reinterpret_cast<const float4*>(pass.logits.row(own_row()) + first);
  const bool present = first < pass.logits.cols;
  const float4 low = present ? place[0] : float4{0, 0, 0, 0};
  const float4 high = present ? place[1] : float4{0, 0, 0, 0};
  LaneTokens logits{first, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  DUNLIN_UNROLL
  for (int i = 0; i < kLaneTokens; ++i) {
    if (first + i >= pass.logits.cols) logits.values[i] = -INFINITY;
  }
  return logits;
}

DUNLIN_DEVICE void apply_marks(const SamplingPass& pass, const RowRequest& request, LaneTokens& logits) {
  const auto* place = reinterpret_cast<const uint4*>(pass.marks.row(request.slot) + logits.first);
  const uint4 low = place[0];
  const uint4 high = place[1];
  const uint32_t words[kLaneTokens]{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  DUNLIN_UNROLL
  for (int i = 0; i < kLaneTokens; ++i) {
    if (words[i] == 0) continue;
    const auto mark = std::bit_cast<TokenMark>(words[i]);
    float& logit = logits.values[i];
    if (mark.bias != 0) logit += pass.biases.row(request.slot)[mark.bias - 1];
    if (mark.occurrences != 0) logit = request.penalties.apply(logit, mark.occurrences - 1);
    if (mark.stops != 0 && request.bans) logit = kBannedLogit;
  }
}

DUNLIN_DEVICE void apply_mask(const uint32_t* words, LaneTokens& logits) {
  static_assert(RowMask::kWordTokens % kLaneTokens == 0);
  const uint32_t bits = words[logits.first / RowMask::kWordTokens] >> logits.first % RowMask::kWordTokens;
  DUNLIN_UNROLL
  for (int i = 0; i < kLaneTokens; ++i) {
    if ((bits >> i & 1) == 0) logits.values[i] = kMaskedLogit;
  }
}

DUNLIN_DEVICE LaneTokens adjusted(const SamplingPass& pass, const RowRequest& request, LaneTokens logits) {
  if (logits.first >= pass.logits.cols) return logits;
  if (request.adjusts) apply_marks(pass, request, logits);
  if (request.mask != nullptr) apply_mask(request.mask, logits);
  return logits;
}

// The inverse of ordered_key().
DUNLIN_DEVICE float value_of(uint32_t key) { return float_of((key & 0x80000000) != 0 ? key & 0x7FFFFFFF : ~key); }

DUNLIN_DEVICE float weight_of(float logit, const RowRequest& request, const RowProgress& progress) {
  return expf(rounded_product(logit - progress.maximum, request.inverse_temperature));
}

// From 0 to 1. Those under the floor, and any NaN, are zero.
DUNLIN_DEVICE LaneTokens kept_weights(const SamplingPass& pass, const RowRequest& request, const RowProgress& progress,
                                      int group) {
  LaneTokens weights = adjusted(pass, request, raw_logits(pass, group));
  DUNLIN_UNROLL
  for (float& value : weights.values) {
    value = weight_of(value, request, progress);
    if (!(value >= progress.floor)) value = 0;
  }
  return weights;
}

// Calls body(group, kept weights) with the whole warp, for those of its groups that may have a weight of `lowest` or
// more. Real logits leave few. Each of the others goes to skip(group), in one lane.
template <class Body, class Skip>
DUNLIN_DEVICE void for_own_heavy_groups(const SamplingPass& pass, const RowRequest& request,
                                        const RowProgress& progress, float lowest, const Body& body, const Skip& skip) {
  constexpr float kSlack = 0.999F;  // expf is not quite monotonic
  const int step = pass.blocks_per_row * kBlockGroups;
  const int count = group_count(pass);
  for (int first = first_own_group(); first < count; first += kWarpSize * step) {
    const int own = first + lane_index() * step;
    bool heavy = own < count;
    // With one group for each warp, looking would only delay it.
    if (heavy && count > step) {
      heavy = weight_of(value_of(pass.peaks.row(own_row())[own]), request, progress) >= lowest * kSlack;
      if (!heavy) skip(own);
    }
    for (uint32_t lanes = ballot(heavy); lanes != 0; lanes &= lanes - 1) {
      const int group = first + count_bits(~lanes & (lanes - 1)) * step;
      body(group, kept_weights(pass, request, progress, group));
    }
  }
}

// A weight in units of the negligible one. The largest vocabulary adds up to 2^62.
DUNLIN_DEVICE Wide mass_of(float weight) { return static_cast<Wide>(llrintf(weight * (1 / kNegligibleWeight))); }

// Keys that order tokens by their logits, ties going to the lower id.
DUNLIN_DEVICE Wide token_key(float logit, TokenId token) {
  return Wide{ordered_key(logit)} << 32 | ~static_cast<uint32_t>(token);
}
DUNLIN_DEVICE TokenId token_of(Wide key) { return static_cast<TokenId>(~static_cast<uint32_t>(key)); }
DUNLIN_DEVICE float logit_of(Wide key) { return value_of(key >> 32); }

DUNLIN_DEVICE Wide larger(Wide a, Wide b) { return a > b ? a : b; }

DUNLIN_DEVICE Wide warp_largest(Wide value) {
  const uint32_t high = warp_max(static_cast<uint32_t>(value >> 32));
  return Wide{high} << 32 | warp_max(value >> 32 == high ? static_cast<uint32_t>(value) : 0);
}

// The start of every pass's shared memory.
struct Exchange {
  Wide by_warp[kBlockGroups];
  Wide left;
  int group;
};

// Gives every thread the value of each warp's last lane.
DUNLIN_DEVICE const Wide* exchange_between_warps(Wide value) {
  Wide* by_warp = shared_memory<Exchange>()->by_warp;
  sync_block();
  if (lane_index() == kWarpSize - 1) by_warp[thread_index() / kWarpSize] = value;
  sync_block();
  return by_warp;
}

DUNLIN_DEVICE Wide block_largest(Wide value) {
  const Wide* by_warp = exchange_between_warps(warp_largest(value));
  DUNLIN_UNROLL
  for (int warp = 0; warp < kBlockGroups; ++warp) value = larger(value, by_warp[warp]);
  return value;
}

struct BlockSum {
  Wide before;  // of the lower threads
  Wide total;
};

DUNLIN_DEVICE BlockSum block_sum(Wide value) {
  const Wide running = running_sum(value);
  const Wide* by_warp = exchange_between_warps(running);
  BlockSum sum{running - value, 0};
  DUNLIN_UNROLL
  for (int warp = 0; warp < kBlockGroups; ++warp) {
    if (warp < thread_index() / kWarpSize) sum.before += by_warp[warp];
    sum.total += by_warp[warp];
  }
  return sum;
}

// True in the last of a row's blocks to come here, which can then load_fresh() what the others wrote.
DUNLIN_DEVICE bool arrives_last(const SamplingPass& pass) {
  sync_block();
  return sync_block_any(thread_index() == 0 && count_arrival(&pass.progress[own_row()].arrivals, pass.blocks_per_row));
}

inline LaunchShape shape_of(const SamplingPass& pass, int shared_bytes = sizeof(Exchange)) {
  return {{pass.rows, pass.blocks_per_row}, kThreads, shared_bytes};
}

}  // namespace dunlin::cuda::sampling
