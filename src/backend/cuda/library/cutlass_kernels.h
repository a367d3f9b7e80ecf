#pragma once

#include "backend/cuda/library/block_scaled_gemm.h"

// Each is compiled only for its own chips. They return null, or why CUTLASS refused.
namespace dunlin::cuda {

const char* multiply_on_sm100(Stream& stream, const LibraryPlace& place, const GroupedProduct& product);
const char* multiply_on_sm120(Stream& stream, const LibraryPlace& place, const GroupedProduct& product);

}  // namespace dunlin::cuda
