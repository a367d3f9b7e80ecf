#pragma once

#include <cmath>

#include "backend/cuda/hardware/arithmetic.cuh"
#include "backend/cuda/views.h"

// Small steps that many kernels share.
namespace dunlin::cuda {

DUNLIN_DEVICE int lane_index() { return thread_index() & (kWarpSize - 1); }
// The shuffle tells the compiler that all lanes agree, so call it with the whole warp.
DUNLIN_DEVICE int warp_index() { return shuffle(thread_index() / kWarpSize, 0); }

// The same value, which the compiler can neither compute early nor compute again inside a loop. Takes the whole warp.
DUNLIN_DEVICE int computed_here(int value) { return shuffle(value, lane_index()); }

// Over each aligned group of `kLanes` lanes; all of them get the result.
template <int kLanes = kWarpSize>
DUNLIN_DEVICE float sum_over_lanes(float value) {
  DUNLIN_UNROLL
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int kLanes = kWarpSize>
DUNLIN_DEVICE float max_over_lanes(float value) {
  DUNLIN_UNROLL
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// The sum of this lane's value and those of all lower lanes.
template <class T>
DUNLIN_DEVICE T running_sum(T value) {
  DUNLIN_UNROLL
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    const T lower = shuffle_up(value, lanes);
    if (lane_index() >= lanes) value += lower;
  }
  return value;
}

// Unsigned keys that order as the floats do.
DUNLIN_DEVICE uint32_t ordered_key(float value) {
  const uint32_t bits = bits_of(value + 0.0F);  // -0 ties with 0
  return (bits & 0x80000000) != 0 ? ~bits : bits | 0x80000000;
}

// Four columns of a product's result. The loads of up to eight planes are in flight together.
DUNLIN_DEVICE float4 sum_planes(const Summands& summands, int row, int col) {
  constexpr int kTogether = 8;
  const float* place = summands.first.row(row) + col;
  float4 sum{0, 0, 0, 0};
  DUNLIN_NO_UNROLL
  for (int first = 0; first < summands.planes; first += kTogether) {
    float4 terms[kTogether];
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i, place += summands.plane_stride) {
      terms[i] = first + i < summands.planes ? *reinterpret_cast<const float4*>(place) : float4{0, 0, 0, 0};
    }
    DUNLIN_UNROLL
    for (const float4& term : terms) sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }
  return sum;
}

}  // namespace dunlin::cuda
