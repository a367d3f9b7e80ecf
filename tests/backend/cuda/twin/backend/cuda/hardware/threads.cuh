#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <source_location>
#include <type_traits>
#include <utility>

#include "backend/cuda/runtime.h"

// The host twin of src/backend/cuda/hardware, which documents these calls. The emulator defines what is declared here.
#define DUNLIN_DEVICE inline
#define DUNLIN_HOST_DEVICE inline
#define DUNLIN_KERNEL(threads, blocks) void
#define DUNLIN_UNROLL
#define DUNLIN_NO_UNROLL

// NOLINTBEGIN(readability-identifier-naming): CUDA's names
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
// NOLINTEND(readability-identifier-naming)

namespace dunlin::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = ~0U;

// Where a kernel made a call, for reports.
using Site = std::source_location;

namespace emulator {

// What Stream::launch takes for a kernel.
struct Kernel {
  void (*function)();
  void (*call)(void (*function)(), const void* arguments);
  size_t argument_bytes;
  Site launched_at;
};

// The thread that has the processor. Only one kernel runs at a time in a process.
struct Running {
  int architecture = 0;
  int thread = 0;
  Grid block;
  LaunchShape shape;
  uint8_t* shared = nullptr;
  bool pauses_after_atomic = false;
};
extern Running running;

// Every lane's value, once the whole warp has given one.
const uint64_t* gather(uint64_t value, Site site);

template <class T>
T from_lane(T value, int lane, Site site) {
  static_assert(std::is_arithmetic_v<T>);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, gather(bits, site) + (lane & (kWarpSize - 1)), sizeof(T));
  return value;
}

void pause_if_global(const void* place);

// Threads change only inside the emulator's calls, so this needs no lock.
template <class T>
T exchange(T* place, T value) {
  const T old = std::exchange(*place, value);
  if (running.pauses_after_atomic) pause_if_global(place);
  return old;
}

}  // namespace emulator

inline int architecture() { return emulator::running.architecture; }

template <class Arguments>
void launch(Stream& stream, void (*kernel)(Arguments), const LaunchShape& shape, const Arguments& arguments,
            Site site = Site::current()) {
  static_assert(std::is_trivially_copyable_v<Arguments> && alignof(Arguments) <= alignof(std::max_align_t));
  const auto call = [](void (*function)(), const void* bytes) {
    reinterpret_cast<void (*)(Arguments)>(function)(*static_cast<const Arguments*>(bytes));
  };
  const emulator::Kernel described{reinterpret_cast<void (*)()>(kernel), call, sizeof(Arguments), site};
  stream.launch(&described, shape, &arguments);
}

inline int thread_index() { return emulator::running.thread; }
inline int block_threads() { return emulator::running.shape.threads; }
inline Grid block_index() { return emulator::running.block; }
inline Grid grid_size() { return emulator::running.shape.blocks; }

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::running.shared);
}

void wait_for_earlier_kernels(Site site = Site::current());
void let_next_kernel_start(Site site = Site::current());

void sync_block(Site site = Site::current());
bool sync_block_any(bool condition, Site site = Site::current());
void sync_threads(int barrier, int threads, Site site = Site::current());
void arrive_threads(int barrier, int threads, Site site = Site::current());

void sync_warp(Site site = Site::current());
uint32_t ballot(bool condition, Site site = Site::current());
uint32_t lanes_with_same(uint32_t value, Site site = Site::current());
uint32_t warp_max(uint32_t value, Site site = Site::current());
uint32_t warp_min(uint32_t value, Site site = Site::current());
int warp_sum(int value, Site site = Site::current());

template <class T>
T shuffle(T value, int lane, Site site = Site::current()) {
  return emulator::from_lane(value, lane, site);
}
template <class T>
T shuffle_xor(T value, int lane_mask, Site site = Site::current()) {
  return emulator::from_lane(value, thread_index() ^ lane_mask, site);
}
template <class T>
T shuffle_up(T value, int lanes, Site site = Site::current()) {
  const int lane = thread_index() % kWarpSize;
  return emulator::from_lane(value, lane >= lanes ? lane - lanes : lane, site);
}

template <class T>
T atomic_add(T* place, T value) {
  return emulator::exchange(place, *place + value);
}
template <class T>
T atomic_max(T* place, T value) {
  return emulator::exchange(place, std::max(*place, value));
}
template <class T>
T atomic_min(T* place, T value) {
  return emulator::exchange(place, std::min(*place, value));
}
template <class T>
T atomic_or(T* place, T value) {
  return emulator::exchange(place, *place | value);
}

inline void fence_device() {}

}  // namespace dunlin::cuda
