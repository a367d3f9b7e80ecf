#pragma once

#include "backend/cuda/hardware/threads.cuh"

namespace dunlin::cuda {

namespace emulator {
void wait_for_copies(int pending, Site site);
}

uint32_t shared_address(const void* place, Site site = Site::current());

template <class T>
T load_fresh(const T* place) {
  return *place;
}
uint4 load_once(const void* place, Site site = Site::current());

void copy_async(void* shared, const void* global, bool present = true, Site site = Site::current());
void commit_copies();
template <int kPending>
void wait_for_copies(Site site = Site::current()) {
  emulator::wait_for_copies(kPending, site);
}

struct alignas(8) Barrier {
  uint64_t state;
};

void init_barrier(Barrier& barrier, int arrivals, Site site = Site::current());
void arrive(Barrier& barrier, Site site = Site::current());
void arrive_after_copies(Barrier& barrier, Site site = Site::current());
void wait_for_phase(Barrier& barrier, int parity, Site site = Site::current());

inline bool has_bulk_copies() { return architecture() >= 90; }

enum class Reuse : uint64_t { kOnce, kLikely };

void arrive_expecting(Barrier& barrier, int bytes, Site site = Site::current());
void copy_bulk(void* shared, const void* global, int bytes, Barrier& barrier, Reuse reuse, Site site = Site::current());
void prefetch_to_l2(const void* global, int bytes, Site site = Site::current());
void fence_async_proxy();

}  // namespace dunlin::cuda
