#pragma once

#include "backend/cuda/hardware/threads.cuh"

// For data that passes through the caches once, and should leave them before anything else.
namespace dunlin::cuda {

DUNLIN_DEVICE uint4 load_streaming(const uint4* place) { return __ldcs(place); }
DUNLIN_DEVICE void store_streaming(uint4* place, uint4 value) { __stcs(place, value); }

}  // namespace dunlin::cuda
