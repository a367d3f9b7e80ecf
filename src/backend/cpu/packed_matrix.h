#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/tile_layout.h"
#include "backend/host/memory.h"
#include "backend/host/thread_pool.h"

namespace dunlin::cpu {

// Weights in tiles, at the width that the checkpoint has. The last tile is filled up with zeros.
struct PackedMatrix final : Matrix {
  struct Tile {
    Encoding encoding;
    const uint8_t* codes;
    const uint8_t* scales;
    float scale;  // applies to the whole tile; NaN if one of its weights is not finite
  };

  PackedMatrix(std::span<const MatrixView> parts, const TileLayout& layout, host::Arena& arena, host::ThreadPool& pool);

  int depth;
  std::vector<Tile> tiles;
};

inline const PackedMatrix& packed(const Matrix& matrix) { return static_cast<const PackedMatrix&>(matrix); }

}  // namespace dunlin::cpu
