#pragma once

#include "backend/cuda/attention/softmax.cuh"

namespace dunlin::cuda {

DUNLIN_DEVICE PartTotals no_totals() { return {-FLT_MAX, 0}; }

// Four channels of a head, summed over parts of its keys.
struct MergedChannels {
  template <int kCount>
  DUNLIN_DEVICE void add(const PartTotals (&parts)[kCount], const float4 (&values)[kCount]) {
    float raised = totals.max;
    DUNLIN_UNROLL
    for (const PartTotals& part : parts) raised = fmaxf(raised, part.max);
    const float shrink = fast_exp2(totals.max - raised);
    totals = {raised, totals.sum * shrink};
    sums = {sums.x * shrink, sums.y * shrink, sums.z * shrink, sums.w * shrink};
    DUNLIN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float weight = fast_exp2(parts[i].max - raised);
      totals.sum += weight * parts[i].sum;
      sums = {sums.x + weight * values[i].x, sums.y + weight * values[i].y, sums.z + weight * values[i].z,
              sums.w + weight * values[i].w};
    }
  }

  // The head's output, as BF16.
  DUNLIN_DEVICE uint2 pairs(const AttendCall& call) const {
    const float scale = call.cache.value_scale * fast_inverse(totals.sum);
    return {bf16_pair(sums.x * scale, sums.y * scale), bf16_pair(sums.z * scale, sums.w * scale)};
  }

  DUNLIN_DEVICE void write(const AttendCall& call, int row, int column) const {
    *reinterpret_cast<uint2*>(call.out.row(row) + column) = pairs(call);
  }

  PartTotals totals = no_totals();
  float4 sums{0, 0, 0, 0};
};

// How a kernel merges the parts of some rows. So that it needs only one trip to memory, the more parts a row is likely
// to have, the more lanes share the same four channels.
struct PartMerge {
  static constexpr int kThreads = 128;
  static constexpr int kTogether = 8;
  static constexpr int kMostLaneBits = 4;

  PartMerge(Parts scratch, int likely_parts) : parts(scratch) {
    while (lane_bits < kMostLaneBits && kTogether << lane_bits < likely_parts) ++lane_bits;
  }

  LaunchShape shape(const AttendCall& call, int rows) const {
    const int width = call.cache.shape.query_heads * call.cache.shape.head_dim;
    return {{rows, divide_up(width / 4 << lane_bits, int{kThreads})}, kThreads};
  }

  DUNLIN_DEVICE void run(const AttendCall& call, int row, int first_part, int count) const {
    const int heads = call.cache.shape.query_heads;
    const int width = heads * call.cache.shape.head_dim;
    const int lanes = 1 << lane_bits;
    const int thread = block_index().y * kThreads + thread_index();
    const int column = std::min(4 * (thread >> lane_bits), width - 4);
    const int own_part = thread & (lanes - 1);
    const PartTotals* const totals = parts.totals + (first_part * heads + column / call.cache.shape.head_dim);
    const float* const values = parts.values + (first_part * width + column);
    wait_for_earlier_kernels();
    if (count == 0) return;

    MergedChannels merged;
    DUNLIN_NO_UNROLL
    for (int first = own_part; first < count; first += kTogether * lanes) {
      PartTotals some_totals[kTogether];
      float4 some_values[kTogether];
      DUNLIN_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const int part = first + i * lanes;
        const int head = part * heads;
        const int channel = part * width;
        some_totals[i] = part < count ? totals[head] : no_totals();
        some_values[i] = part < count ? *reinterpret_cast<const float4*>(&values[channel]) : float4{0, 0, 0, 0};
      }
      merged.add(some_totals, some_values);
    }
    DUNLIN_NO_UNROLL
    for (int mask = 1; mask < lanes; mask *= 2) {
      const auto other = [&](float value) { return shuffle_xor(value, mask); };
      const PartTotals other_totals[] = {{other(merged.totals.max), other(merged.totals.sum)}};
      const float4 other_sums[] = {
          {other(merged.sums.x), other(merged.sums.y), other(merged.sums.z), other(merged.sums.w)}};
      merged.add(other_totals, other_sums);
    }
    if (own_part == 0 && 4 * (thread >> lane_bits) < width) merged.write(call, row, column);
  }

  Parts parts;
  int lane_bits = 0;
};

}  // namespace dunlin::cuda
