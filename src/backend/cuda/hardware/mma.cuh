#pragma once

#include <array>

#include "backend/cuda/hardware/copies.cuh"

// The tensor cores of every chip: a warp adds A (16 x 16) times B (16 x 8) to C. Lane 4g + t holds
//   of A, the pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8), each running along k;
//   of B, the pairs at (k = 2t, n = g) and (2t + 8, g);
//   of C, (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
namespace dunlin::cuda {

enum class Half { kBf16, kF16 };

using Fragment = std::array<uint32_t, 4>;
using Sums = std::array<float, 4>;

template <Half kType = Half::kBf16>
DUNLIN_DEVICE void mma(Sums& c, const Fragment& a, uint32_t b0, uint32_t b1) {
#define DUNLIN_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Half::kBf16) {
    DUNLIN_MMA("bf16");
  } else {
    DUNLIN_MMA("f16");
  }
#undef DUNLIN_MMA
}

// Reads four 8 x 8 matrices of 16-bit numbers from shared memory. Lane 8m + r names row r of matrix m. Word m of lane
// 4g + t gets matrix m's pair at (g, 2t); or, transposed, its numbers at (2t, g) and (2t + 1, g).
template <bool kTransposed = false>
DUNLIN_DEVICE Fragment load_matrices(const void* row) {
  Fragment words;
#define DUNLIN_LOAD(order)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
               : "r"(shared_address(row))                                                  \
               : "memory")
  if constexpr (kTransposed) {
    DUNLIN_LOAD(".trans");
  } else {
    DUNLIN_LOAD("");
  }
#undef DUNLIN_LOAD
  return words;
}

// Transposes the 8 x 8 matrix of which lane 4g + t holds the pair at (g, 2t).
DUNLIN_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace dunlin::cuda
