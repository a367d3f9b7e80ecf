#pragma once

#include <cmath>

#include "backend/cuda/hardware/arithmetic.cuh"
#include "base/layer_math.h"

namespace dunlin::cuda {

// Comparisons, as fminf would swallow a NaN.
DUNLIN_DEVICE float activate(const GatedActivation& activation, float gate, float up) {
  constexpr float kLog2E = 1.44269504F;
  gate = gate > activation.limit ? activation.limit : gate;
  up = fabsf(up) > activation.limit ? copysignf(activation.limit, up) : up;
  return gate * fast_inverse(1 + fast_exp2(-kLog2E * activation.alpha * gate)) * (up + activation.up_offset);
}

}  // namespace dunlin::cuda
