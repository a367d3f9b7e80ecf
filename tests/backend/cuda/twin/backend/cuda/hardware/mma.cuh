#pragma once

#include <array>

#include "backend/cuda/hardware/copies.cuh"

namespace dunlin::cuda {

enum class Half { kBf16, kF16 };

using Fragment = std::array<uint32_t, 4>;
using Sums = std::array<float, 4>;

namespace emulator {
void mma(Half type, Sums& c, const Fragment& a, uint32_t b0, uint32_t b1, Site site);
Fragment load_matrices(bool transposed, const void* row, Site site);
}  // namespace emulator

template <Half kType = Half::kBf16>
void mma(Sums& c, const Fragment& a, uint32_t b0, uint32_t b1, Site site = Site::current()) {
  emulator::mma(kType, c, a, b0, b1, site);
}

template <bool kTransposed = false>
Fragment load_matrices(const void* row, Site site = Site::current()) {
  return emulator::load_matrices(kTransposed, row, site);
}

uint32_t transpose_matrix(uint32_t pair, Site site = Site::current());

}  // namespace dunlin::cuda
