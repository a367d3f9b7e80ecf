#pragma once

#include "backend/cuda/attention/softmax.cuh"

namespace dunlin::cuda {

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

  DUNLIN_DEVICE void write(const AttendCall& call, int row, int column) const {
    const float scale = call.cache.value_scale * fast_inverse(totals.sum);
    *reinterpret_cast<uint2*>(call.out.row(row) + column) = {bf16_pair(sums.x * scale, sums.y * scale),
                                                             bf16_pair(sums.z * scale, sums.w * scale)};
  }

  PartTotals totals{-FLT_MAX, 0};
  float4 sums{0, 0, 0, 0};
};

constexpr int kMergeThreads = 64;

inline LaunchShape merge_shape(const AttendCall& call, int rows) {
  const AttentionShape& shape = call.cache.shape;
  return {{rows, divide_up(shape.query_heads * shape.head_dim, 4 * kMergeThreads)}, kMergeThreads};
}

// The body of a kernel with merge_shape(), for a row whose parts are neighbours.
DUNLIN_DEVICE void merge_parts(const AttendCall& call, const Parts& parts, int row, int first_part, int count) {
  constexpr int kTogether = 16;
  const int heads = call.cache.shape.query_heads;
  const int width = heads * call.cache.shape.head_dim;
  const int column = 4 * (block_index().y * kMergeThreads + thread_index());
  const int head = column / call.cache.shape.head_dim;
  wait_for_earlier_kernels();
  if (count == 0 || column >= width) return;

  MergedChannels merged;
  DUNLIN_NO_UNROLL
  for (int first = 0; first < count; first += kTogether) {
    PartTotals totals[kTogether];
    float4 values[kTogether];
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const size_t part = first_part + first + i;
      const bool present = first + i < count;
      totals[i] = present ? parts.totals[part * heads + head] : PartTotals{-FLT_MAX, 0};
      values[i] = present ? *reinterpret_cast<const float4*>(parts.values + part * width + column) : float4{0, 0, 0, 0};
    }
    merged.add(totals, values);
  }
  merged.write(call, row, column);
}

}  // namespace dunlin::cuda
