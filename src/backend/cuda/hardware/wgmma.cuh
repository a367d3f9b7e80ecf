#pragma once

#include "backend/cuda/hardware/mma.cuh"

// Hopper's tensor cores. A warpgroup (four warps, from a multiple of four) adds A (64 x 16) times B (16 x kN) to C, in
// the background. Warp w holds rows 16w to 16w + 15, laid out as for mma(), with one Sums for each eight columns.
namespace dunlin::cuda {

constexpr int kWarpgroupSize = 128;

DUNLIN_DEVICE constexpr bool has_wgmma() { return architecture() == 90; }

// A matrix descriptor for the 128-byte swizzle: lines of 128 bytes, where the 16-byte piece p of line r lies at
// p ^ (r % 8), in groups of eight lines that are aligned to 1,024 bytes. Lines run along k, and `stride_bytes` parts
// the groups. In a transposed B they run along n, and `leading_bytes` parts the runs of 64 columns.
DUNLIN_DEVICE uint64_t swizzled_tile(const void* start, int stride_bytes = 1024, int leading_bytes = 16) {
  return (shared_address(start) & 0x3FFFF) >> 4 | uint64_t(leading_bytes >> 4) << 16 |
         uint64_t(stride_bytes >> 4) << 32 | uint64_t{1} << 62;
}

#if __CUDA_ARCH__ == 900
#define DUNLIN_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define DUNLIN_HOPPER_ASM(...) __trap()
#endif

// Comes between other accesses to a product's registers and the product.
DUNLIN_DEVICE void begin_wgmma() { DUNLIN_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
DUNLIN_DEVICE void commit_wgmma() { DUNLIN_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }
// Waits for the committed groups, except the newest `kPending`. Until then their registers and tiles are in use.
template <int kPending>
DUNLIN_DEVICE void wait_for_wgmma() {
  DUNLIN_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving accesses to these registers across the nearest wgmma call.
DUNLIN_DEVICE void pin_registers(Sums& sums) {
  asm volatile("" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])::"memory");
}
DUNLIN_DEVICE void pin_registers(Fragment& words) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
}

// A warpgroup gives up registers, or takes those that another gave up, until each thread has `kCount`.
template <int kCount>
DUNLIN_DEVICE void release_registers() {
  DUNLIN_HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
DUNLIN_DEVICE void claim_registers() {
  DUNLIN_HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

#define DUNLIN_SUMS(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define DUNLIN_SUMS_16 DUNLIN_SUMS(0), DUNLIN_SUMS(1)
#define DUNLIN_SUMS_32 DUNLIN_SUMS_16, DUNLIN_SUMS(2), DUNLIN_SUMS(3)
#define DUNLIN_SUMS_64 DUNLIN_SUMS_32, DUNLIN_SUMS(4), DUNLIN_SUMS(5), DUNLIN_SUMS(6), DUNLIN_SUMS(7)
#define DUNLIN_SUMS_96 DUNLIN_SUMS_64, DUNLIN_SUMS(8), DUNLIN_SUMS(9), DUNLIN_SUMS(10), DUNLIN_SUMS(11)
#define DUNLIN_SUMS_128 DUNLIN_SUMS_96, DUNLIN_SUMS(12), DUNLIN_SUMS(13), DUNLIN_SUMS(14), DUNLIN_SUMS(15)
#define DUNLIN_SUMS_160 DUNLIN_SUMS_128, DUNLIN_SUMS(16), DUNLIN_SUMS(17), DUNLIN_SUMS(18), DUNLIN_SUMS(19)
#define DUNLIN_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define DUNLIN_NAMES_32 DUNLIN_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DUNLIN_NAMES_64 \
  DUNLIN_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DUNLIN_NAMES_96 \
  DUNLIN_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define DUNLIN_NAMES_128 \
  DUNLIN_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define DUNLIN_NAMES_160 \
  DUNLIN_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"

template <Half kType>
struct HalfName {
  static constexpr char kText[] = "bf16";
};
template <>
struct HalfName<Half::kF16> {
  static constexpr char kText[] = "f16";
};

constexpr bool is_wgmma_width(int n) { return n == 16 || (n % 32 == 0 && n <= 160); }

// With A in registers. Without `add`, C's old values are dropped.
template <int kN, Half kType = Half::kBf16, bool kTransposedB = false>
DUNLIN_DEVICE void wgmma(Sums* c, const Fragment& a, uint64_t b, bool add = true) {
  static_assert(is_wgmma_width(kN));
#define DUNLIN_WGMMA(n, a0, a1, a2, a3, tile, flag, type, order)                                                      \
  if constexpr (kN == n) {                                                                                            \
    DUNLIN_HOPPER_ASM(                                                                                                \
        "{.reg .pred add; setp.ne.b32 add, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.%" #type     \
        ".%" #type " {" DUNLIN_NAMES_##n "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #tile                       \
                                         ", add, 1, 1, %" #order ";}" : DUNLIN_SUMS_##n : "r"(a[0]),                  \
        "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "C"(HalfName<kType>::kText), "n"(int{kTransposedB})); \
  }
  DUNLIN_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
  DUNLIN_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
  DUNLIN_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
  DUNLIN_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
  DUNLIN_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
  DUNLIN_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
#undef DUNLIN_WGMMA
}

// With A in shared memory.
template <int kN, Half kType = Half::kBf16, bool kTransposedB = false>
DUNLIN_DEVICE void wgmma(Sums* c, uint64_t a, uint64_t b, bool add = true) {
  static_assert(is_wgmma_width(kN));
#define DUNLIN_WGMMA(n, left, tile, flag, type, order)                                                        \
  if constexpr (kN == n) {                                                                                    \
    DUNLIN_HOPPER_ASM("{.reg .pred add; setp.ne.b32 add, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                      "k16.f32.%" #type ".%" #type " {" DUNLIN_NAMES_##n                                      \
                      "}, %" #left ", %" #tile ", add, 1, 1, 0, %" #order ";}" : DUNLIN_SUMS_##n : "l"(a),    \
                      "l"(b), "r"(int{add}), "C"(HalfName<kType>::kText), "n"(int{kTransposedB}));            \
  }
  DUNLIN_WGMMA(16, 8, 9, 10, 11, 12)
  DUNLIN_WGMMA(32, 16, 17, 18, 19, 20)
  DUNLIN_WGMMA(64, 32, 33, 34, 35, 36)
  DUNLIN_WGMMA(96, 48, 49, 50, 51, 52)
  DUNLIN_WGMMA(128, 64, 65, 66, 67, 68)
  DUNLIN_WGMMA(160, 80, 81, 82, 83, 84)
#undef DUNLIN_WGMMA
}

}  // namespace dunlin::cuda
