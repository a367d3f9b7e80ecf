#include "backend/cpu/kernels.h"

// Each target costs build time, so only those that change the inner loops are kept. Tiles need vectors of a fixed size.
#define HWY_DISABLED_TARGETS \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_DL | HWY_SSE4 | HWY_SSSE3 | HWY_ALL_SVE | HWY_NEON_BF16 | HWY_NEON)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

#include "backend/cpu/multiply-inl.h"
#include "backend/cpu/rows-inl.h"

namespace dunlin::cpu::HWY_NAMESPACE {

const Kernels* target_kernels() {
  static constexpr Kernels kKernels{.name = kTile.paired             ? "AVX-512 BF16"
                                            : HWY_TARGET == HWY_AVX3 ? "AVX-512"
                                            : HWY_TARGET == HWY_AVX2 ? "AVX2"
                                            : HWY_TARGET == HWY_SSE2 ? "SSE2"
                                            : HWY_TARGET_IS_NEON     ? "NEON"
                                                                     : "128-bit vectors",
                                    .tile = kTile,
                                    .multiply = multiply,
                                    .to_operands = to_operands,
                                    .activate = activate,
                                    .scale_into = scale_into,
                                    .normalise = normalise,
                                    .rotate = rotate,
                                    .softmax_page = softmax_page,
                                    .dot_4x4 = dot_4x4,
                                    .logit_math = {maximum, exponentiate}};
  return &kKernels;
}

}  // namespace dunlin::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace dunlin::cpu {

HWY_EXPORT(target_kernels);

const Kernels& best_kernels() { return *HWY_DYNAMIC_DISPATCH(target_kernels)(); }

}  // namespace dunlin::cpu
#endif
