#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/runtime.h"

// Kernels reach the hardware only through this folder, so that tests can put a host twin in its place.
#define DUNLIN_DEVICE __device__ __forceinline__
#define DUNLIN_HOST_DEVICE __host__ __device__ __forceinline__
// Declares `name(const Arguments arguments)`, whose registers let `blocks` blocks of `threads` share a multiprocessor.
#define DUNLIN_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks) void
#define DUNLIN_UNROLL _Pragma("unroll")
#define DUNLIN_NO_UNROLL _Pragma("unroll 1")

namespace dunlin::cuda {

constexpr int kWarpSize = 32;

// The chip that this code is compiled for, as in Chip::architecture.
DUNLIN_DEVICE constexpr int architecture() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ / 10;
#else
  return 0;
#endif
}

template <class Arguments>
void launch(Stream& stream, void (*kernel)(Arguments), const LaunchShape& shape, const Arguments& arguments) {
  stream.launch(reinterpret_cast<const void*>(kernel), shape, &arguments);
}

DUNLIN_DEVICE int thread_index() { return threadIdx.x; }
DUNLIN_DEVICE int block_threads() { return blockDim.x; }
DUNLIN_DEVICE Grid block_index() { return {int(blockIdx.x), int(blockIdx.y), int(blockIdx.z)}; }
DUNLIN_DEVICE Grid grid_size() { return {int(gridDim.x), int(gridDim.y), int(gridDim.z)}; }

// The block's LaunchShape::shared_bytes, aligned to 1,024. Kernels declare no other shared memory.
template <class T>
DUNLIN_DEVICE T* shared_memory() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

// A kernel may start while earlier ones of its stream still run. Every block must call this before it ends, and each
// thread before it writes global memory, or reads any that the pass writes.
DUNLIN_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block of this one has called this, or ended.
DUNLIN_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DUNLIN_DEVICE void sync_block() { __syncthreads(); }
DUNLIN_DEVICE bool sync_block_any(bool condition) { return __syncthreads_or(condition) != 0; }
// Barriers 1 to 15, each for `threads` threads in whole warps.
DUNLIN_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DUNLIN_DEVICE void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// All 32 lanes take part in these.
constexpr uint32_t kAllLanes = ~0U;
DUNLIN_DEVICE void sync_warp() { __syncwarp(); }
DUNLIN_DEVICE uint32_t ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
DUNLIN_DEVICE uint32_t lanes_with_same(uint32_t value) { return __match_any_sync(kAllLanes, value); }
DUNLIN_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }
DUNLIN_DEVICE uint32_t warp_min(uint32_t value) { return __reduce_min_sync(kAllLanes, value); }
DUNLIN_DEVICE int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }
template <class T>
DUNLIN_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}
template <class T>
DUNLIN_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}
template <class T>
DUNLIN_DEVICE T shuffle_up(T value, int lanes) {
  return __shfl_up_sync(kAllLanes, value, lanes);
}

// On global or shared memory. Each returns the old value.
template <class T>
DUNLIN_DEVICE T atomic_add(T* place, T value) {
  return atomicAdd(place, value);
}
template <class T>
DUNLIN_DEVICE T atomic_max(T* place, T value) {
  return atomicMax(place, value);
}
template <class T>
DUNLIN_DEVICE T atomic_min(T* place, T value) {
  return atomicMin(place, value);
}
template <class T>
DUNLIN_DEVICE T atomic_or(T* place, T value) {
  return atomicOr(place, value);
}

// Orders this thread's global accesses, as all blocks see them. No block may wait for another.
DUNLIN_DEVICE void fence_device() { __threadfence(); }

}  // namespace dunlin::cuda
