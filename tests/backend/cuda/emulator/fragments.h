#pragma once

#include <array>

#include "backend/cuda/hardware/mma.cuh"

// The PTX ISA's fragment layouts, and the arithmetic that mma and wgmma share.
namespace dunlin::cuda::emulator {

// Rows of A, and columns of B, as eight pairs along k.
using Line = std::array<uint32_t, 8>;
using LeftTile = std::array<Line, 16>;
using RightTile = std::array<Line, 8>;

inline void put_a(LeftTile& a, int lane, const Fragment& words) {
  for (int word = 0; word < 4; ++word) a[lane / 4 + word % 2 * 8][lane % 4 + word / 2 * 4] = words[word];
}

// Adds A times each of `count` tiles of B to as many Sums of each lane.
void multiply_tiles(Half type, const LeftTile& a, const RightTile* b, int count, bool add,
                    const std::array<Sums*, kWarpSize>& c);

}  // namespace dunlin::cuda::emulator
