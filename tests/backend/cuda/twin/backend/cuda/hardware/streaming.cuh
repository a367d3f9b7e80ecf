#pragma once

#include "backend/cuda/hardware/threads.cuh"

namespace dunlin::cuda {

inline uint4 load_streaming(const uint4* place) { return *place; }
inline void store_streaming(uint4* place, uint4 value) { *place = value; }

}  // namespace dunlin::cuda
