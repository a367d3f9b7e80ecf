#pragma once

#include "backend/cuda/hardware/threads.cuh"

namespace dunlin::cuda {

inline bool count_arrival(int* counter, int expected) {
  return emulator::exchange(counter, *counter >= expected - 1 ? 0 : *counter + 1) == expected - 1;
}

}  // namespace dunlin::cuda
