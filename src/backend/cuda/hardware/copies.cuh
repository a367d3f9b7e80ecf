#pragma once

#include "backend/cuda/hardware/threads.cuh"

// Asynchronous copies from global to shared memory, and the barriers that report them. Addresses and sizes are
// multiples of 16 bytes.
namespace dunlin::cuda {

DUNLIN_DEVICE uint32_t shared_address(const void* place) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(place));
}

// Reads past this multiprocessor's cache, which may be stale for what another block of the same kernel wrote.
template <class T>
DUNLIN_DEVICE T load_fresh(const T* place) {
  return __ldcg(place);
}

// For 16 bytes that no running kernel writes, and that are read once.
DUNLIN_DEVICE uint4 load_once(const void* place) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(place));
  return value;
}

// Copies 16 bytes; or, if not `present`, writes zeros and reads nothing.
DUNLIN_DEVICE void copy_async(void* shared, const void* global, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}
DUNLIN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for this thread's committed groups, except the newest `kPending`.
template <int kPending>
DUNLIN_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// An mbarrier in shared memory. A phase ends when its arrivals and its expected bytes have all come.
struct alignas(8) Barrier {
  uint64_t state;
};

// Follow it with sync_block().
DUNLIN_DEVICE void init_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

DUNLIN_DEVICE void arrive(Barrier& barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(&barrier)) : "memory");
}

// One arrival, made when all of this thread's copy_async() so far have landed.
DUNLIN_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
DUNLIN_DEVICE void wait_for_phase(Barrier& barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define DUNLIN_PROBE "mbarrier.try_wait"
#else
#define DUNLIN_PROBE "mbarrier.test_wait"
#endif
  asm volatile("{.reg .pred ended; again: " DUNLIN_PROBE
               ".parity.shared.b64 ended, [%0], %1; @!ended bra again;}" ::"r"(shared_address(&barrier)),
               "r"(parity)
               : "memory");
#undef DUNLIN_PROBE
}

// The rest needs sm_90 or later.
DUNLIN_DEVICE constexpr bool has_bulk_copies() { return architecture() >= 90; }

// One arrival, which also makes the phase wait for this many bytes of copy_bulk().
DUNLIN_DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
#endif
}

// What is read once should leave the L2 cache first.
enum class Reuse : uint64_t { kOnce = 0x12F0000000000000, kLikely = 0x1000000000000000 };

DUNLIN_DEVICE void copy_bulk(void* shared, const void* global, int bytes, Barrier& barrier, Reuse reuse) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)),
                 "l"(static_cast<uint64_t>(reuse))
               : "memory");
#endif
}

// A hint; earlier chips skip it.
DUNLIN_DEVICE void prefetch_to_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// Orders ordinary accesses to shared memory before those of copy_bulk() and wgmma().
DUNLIN_DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace dunlin::cuda
