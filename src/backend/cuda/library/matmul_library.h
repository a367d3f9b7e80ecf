#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "backend/cuda/arena.h"
#include "backend/cuda/runtime.h"

namespace dunlin::cuda {

// The vendor's matrix product, as a yardstick.
struct MatmulLibrary {
  std::string name;
  // Of square BF16 matrices, with sums in float32.
  std::function<void(Stream&, const uint16_t* a, const uint16_t* b, uint16_t* out)> multiply;
};

// Loads cuBLASLt, which nothing else needs. Throws an Error where it is not installed.
MatmulLibrary open_matmul_library(int size, Arena& arena);

}  // namespace dunlin::cuda
