// The kernels that work along one row. Highway includes this file once for each target.
#if defined(DUNLIN_CPU_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DUNLIN_CPU_ROWS_INL_H
#undef DUNLIN_CPU_ROWS_INL_H
#else
#define DUNLIN_CPU_ROWS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/cpu/decoders-inl.h"
#include "backend/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace dunlin::cpu::HWY_NAMESPACE {

constexpr float kLog2E = std::numbers::log2e_v<float>;

HWY_INLINE F32 splat(float value) { return hn::Set(kF32, value); }

// Unlike Min on some targets, this lets a NaN through.
HWY_INLINE F32 at_most(F32 values, float limit) {
  return hn::IfThenElse(hn::Gt(values, splat(limit)), splat(limit), values);
}

// 2^x for x up to 127, within two ulps. Results below 2^-100 are zero, so that no later product is subnormal.
HWY_INLINE F32 power_of_two(F32 x) {
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  const F32 rounder = splat(0x1.8p23F + 127);
  const F32 shifted = hn::Add(x, rounder);
  const F32 fraction = hn::Sub(x, hn::Sub(shifted, rounder));
  F32 series = splat(1.5403530e-4F);  // ln(2)^n / n!
  for (const float term : {1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 2.4022651e-1F, 6.9314718e-1F, 1.0F}) {
    series = hn::MulAdd(series, fraction, splat(term));
  }
  const F32 octave = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-100)), hn::Mul(series, octave));
}

// Writes the vectors value_at(0), value_at(kLanes), ... as operands.
template <class ValueAt>
HWY_INLINE void write_operands(int count, uint8_t* operands, const ValueAt& value_at) {
  for (int i = 0; i < count; i += 2 * kLanes) {
    const F32 first = value_at(i);
    const F32 second = value_at(i + kLanes);
    if constexpr (kTile.paired) {
      constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16;
      hn::StoreU(hn::OrderedDemote2To(kBf16, first, second), kBf16, reinterpret_cast<hwy::bfloat16_t*>(operands) + i);
    } else {
      hn::StoreU(first, kF32, reinterpret_cast<float*>(operands) + i);
      hn::StoreU(second, kF32, reinterpret_cast<float*>(operands) + i + kLanes);
    }
  }
}

inline void to_operands(const float* in, int count, float scale, uint8_t* operands) {
  write_operands(count, operands, [&](int i) HWY_ATTR { return hn::Mul(hn::LoadU(kF32, in + i), splat(scale)); });
}

inline void activate(const float* gate, float gate_scale, const float* up, float up_scale,
                     const GatedActivation& activation, uint8_t* operands) {
  write_operands(kTile.width, operands, [&](int i) HWY_ATTR {
    const F32 g = at_most(hn::Mul(hn::LoadU(kF32, gate + i), splat(gate_scale)), activation.limit);
    const F32 u = hn::Mul(hn::LoadU(kF32, up + i), splat(up_scale));
    const F32 clamped = hn::CopySign(at_most(hn::Abs(u), activation.limit), u);
    const F32 decay = power_of_two(at_most(hn::Mul(g, splat(-activation.alpha * kLog2E)), 64));
    return hn::Mul(hn::Div(g, hn::Add(splat(1), decay)), hn::Add(clamped, splat(activation.up_offset)));
  });
}

inline void scale_into(const float* in, int count, float scale, float* out, bool accumulate) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 base = accumulate ? hn::LoadU(kF32, out + i) : hn::Zero(kF32);
    hn::StoreU(hn::MulAdd(hn::LoadU(kF32, in + i), splat(scale), base), kF32, out + i);
  }
}

inline void normalise(const float* in, const float* weight, int count, float epsilon, float* out) {
  F32 even = hn::Zero(kF32);
  F32 odd = even;
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = hn::MulAdd(hn::LoadU(kF32, in + i), hn::LoadU(kF32, in + i), even);
    odd = hn::MulAdd(hn::LoadU(kF32, in + i + kLanes), hn::LoadU(kF32, in + i + kLanes), odd);
  }
  const F32 scale = splat(1 / std::sqrt(hn::ReduceSum(kF32, hn::Add(even, odd)) / static_cast<float>(count) + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(kF32, in + i), scale), hn::LoadU(kF32, weight + i)), kF32, out + i);
  }
}

inline void rotate(float* head, const host::Rotation& rotation) {
  float* partners = head + rotation.pairs;
  for (int i = 0; i < rotation.pairs; i += kLanes) {
    const size_t left = rotation.pairs - i;
    const F32 first = hn::LoadN(kF32, head + i, left);
    const F32 second = hn::LoadN(kF32, partners + i, left);
    const F32 cosine = hn::LoadU(kF32, &rotation.cosines[i]);
    const F32 sine = hn::LoadU(kF32, &rotation.sines[i]);
    hn::StoreN(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), kF32, head + i, left);
    hn::StoreN(hn::MulAdd(first, sine, hn::Mul(second, cosine)), kF32, partners + i, left);
  }
}

inline void softmax_page(float* scores, int visible, RunningSoftmax& state, float* output, int dim, uint8_t* weights) {
  std::fill(scores + visible, scores + kPageTokens, -INFINITY);
  F32 peak = hn::LoadU(kF32, scores);
  for (int i = kLanes; i < kPageTokens; i += kLanes) peak = hn::Max(peak, hn::LoadU(kF32, scores + i));
  if (!hn::AllFalse(kF32, hn::Gt(peak, splat(state.maximum)))) {
    const float maximum = hn::ReduceMax(kF32, peak);
    const float decay = hn::GetLane(power_of_two(splat(state.maximum - maximum)));
    scale_into(output, dim, decay, output, false);
    state = {maximum, state.sum * decay};
  }
  const F32 shift = splat(state.maximum);
  F32 sum = hn::Zero(kF32);
  write_operands(kPageTokens, weights, [&](int i) HWY_ATTR {
    const F32 weight = power_of_two(hn::Sub(hn::LoadU(kF32, scores + i), shift));
    sum = hn::Add(sum, weight);
    return weight;
  });
  state.sum += hn::ReduceSum(kF32, sum);
}

inline void dot_4x4(const float* const* a, const float* const* b, int count, float* out) {
  F32 sums[16];
  HWY_UNROLL(16)
  for (F32& sum : sums) sum = hn::Zero(kF32);
  for (int k = 0; k < count; k += kLanes) {
    HWY_UNROLL(16)
    for (int i = 0; i < 16; ++i) {
      sums[i] = hn::MulAdd(hn::LoadU(kF32, a[i / 4] + k), hn::LoadU(kF32, b[i % 4] + k), sums[i]);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < 16; ++i) out[i] = hn::ReduceSum(kF32, sums[i]);
}

inline float maximum(const float* values, int count) {
  F32 peak = splat(values[0]);
  F32 poison = hn::Zero(kF32);  // x - x is NaN unless x is finite
  const auto take = [&](F32 some) HWY_ATTR {
    peak = hn::Max(peak, some);
    poison = hn::Add(poison, hn::Sub(some, some));
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) take(hn::LoadU(kF32, values + i));
  if (i < count) take(hn::LoadNOr(splat(values[0]), kF32, values + i, count - i));
  return hn::AllFalse(kF32, hn::IsNaN(poison)) ? hn::ReduceMax(kF32, peak) : NAN;
}

inline float exponentiate(const float* values, int count, float shift, float scale, float* out) {
  F32 sum = hn::Zero(kF32);
  F32 lost = sum;  // Kahan's correction: one likely token would swallow the many unlikely ones
  for (int i = 0; i < count; i += kLanes) {
    const F32 some = hn::LoadNOr(splat(-INFINITY), kF32, values + i, count - i);
    const F32 weights = power_of_two(hn::Mul(hn::Sub(some, splat(shift)), splat(scale * kLog2E)));
    hn::StoreN(weights, kF32, out + i, count - i);
    const F32 addend = hn::Add(weights, lost);
    const F32 total = hn::Add(sum, addend);
    lost = hn::Sub(addend, hn::Sub(total, sum));
    sum = total;
  }
  return hn::ReduceSum(kF32, sum);
}

}  // namespace dunlin::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
