#pragma once

#include <fmt/format.h>

#include <array>
#include <deque>
#include <string>
#include <vector>

#include "backend/cuda/emulator/fibre.h"
#include "backend/cuda/emulator/memory.h"
#include "backend/cuda/hardware/wgmma.cuh"

namespace dunlin::cuda::emulator {

constexpr int kMaxThreads = 1024;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kMaxSharedBytes = 227 << 10;
constexpr uint32_t kSharedBase = 1024;  // the address of a block's first shared byte

struct Launch {
  Kernel kernel;
  LaunchShape shape;
  std::vector<std::byte> arguments;
  bool may_start_early = false;
};

// A mask of lanes for each warp.
using Waiters = std::array<uint32_t, kMaxWarps>;

// Work that is committed in groups, and ends only when it is waited for.
struct Groups {
  // How many of the items must have ended once only `pending` groups have not.
  size_t due(size_t pending) const { return ends.size() > pending ? ends[ends.size() - pending - 1] : 0; }
  void clear() {
    ends.clear();
    ended = 0;
  }

  std::vector<size_t> ends;
  size_t ended = 0;
};

struct Thread {
  Fibre fibre;
  Site waits_at;
  std::vector<uint32_t> copies;  // offsets in shared memory
  Groups copy_groups;
};

using Piece = std::array<uint16_t, 8>;

struct Wgmma {
  WgmmaForm form;
  Site site;
  std::array<WgmmaRegisters, kWarpSize> lanes;
  std::vector<Piece> a_tile, b_tile;  // as they were at the start
};

// A piece of shared memory as wgmma last read it.
struct SeenPiece {
  Piece value{};
  uint64_t at_fence = 0;
};

// What a warp does once all its lanes have given their operands.
using WarpStep = void (*)(void* const* operands);

struct Warp {
  uint32_t alive = 0;
  uint32_t ready = 0;
  uint32_t joined = 0;
  WarpStep step = nullptr;
  Site site;
  std::array<void*, kWarpSize> operands{};
  std::array<uint64_t, kWarpSize> gathered{};

  int registers = 0;  // of each thread; 0 until it is set
  bool wgmma_begun = false;
  std::deque<Wgmma> wgmmas;
  Groups wgmma_groups;
};

struct ThreadBarrier {
  int expected = 0;
  int arrived = 0;
  bool any = false;
  bool any_when_opened = false;
  Waiters waiters{};
};

struct PhaseBarrier {
  // A range of shared memory, or the first copies of one thread.
  struct Delivery {
    Thread* thread;
    size_t offset, size;
  };

  Site made_at;
  int arrivals = 0;
  int missing_arrivals = 0;
  int missing_bytes = 0;
  int parity = 0;
  std::vector<Delivery> deliveries;
  size_t due_deliveries = 0;  // those of phases that have ended
  Waiters waiters{};
};

// Runs a block's threads as fibres. A warp keeps the processor until all its lanes wait; a seed picks the next one.
class Block {
 public:
  Block();

  // The block whose thread is running.
  static Block& current() { return *current_; }
  static bool any_running() { return current_ != nullptr; }

  void start(const Launch& launch, Grid index, uint64_t seed);
  // These throw on a fault or a deadlock. The first stops once one thread, or every thread that can, is in
  // wait_for_earlier_kernels(). The second stops after an atomic operation on global memory, if there is one.
  void run_early(bool every_thread);
  void run_to_atomic();
  void finish();
  bool lets_next_start() const { return lets_next_start_; }

  // The rest is for the running thread.
  Thread& thread() { return threads_[running.thread]; }
  Warp& warp() { return warps_[running.thread / kWarpSize]; }
  std::span<Warp> warps() { return {warps_.data(), warp_count_}; }

  void join_warp(WarpStep step, void* operands, Site site);
  void sleep(Waiters& waiters, Site site);
  // Any warp may run before this returns.
  void wake(Waiters& waiters);
  // Barrier 0 with no count is for all threads that have not ended. Returns whether any gave `condition`.
  bool meet(int barrier, int threads, bool waits, bool condition, Site site);
  void wait_for_earlier(Site site);
  void let_next_start(Site site);
  void pause_if_global(const void* place);

  uint32_t shared_offset(const void* place, size_t bytes, size_t alignment, Site site);
  void check_global(const void* place, size_t bytes, Site site);

  // "the kernel `name` (launched at file:line), block (x, y, z)"
  std::string describe() const;

  template <class... Args>
  [[noreturn]] void fault(Site site, fmt::format_string<Args...> format, Args&&... args) {
    record_fault(site, fmt::format(format, std::forward<Args>(args)...));
    abandon();
  }

  std::vector<uint8_t> in_flight;  // what unfinished copies will write, at the same offsets
  std::deque<PhaseBarrier> phase_barriers;
  std::vector<SeenPiece> seen_by_wgmma;
  uint64_t proxy_fences = 0;  // of this block and the earlier ones
  uint64_t proxy_fences_at_start = 0;

 private:
  enum class Stop { kAtEnd, kAtFirstWait, kAtEveryWait, kAtAtomic };

  void run(Stop stop);
  void pause();
  static void thread_main();
  void end_thread();
  void open_if_complete(ThreadBarrier& barrier);
  void yield();
  int any_ready_thread();
  void switch_to(int thread);
  void record_fault(Site site, const std::string& message);
  [[noreturn]] void abandon();
  std::string describe_deadlock() const;
  void check_ending() const;

  static Block* current_;

  GuardedPages stack_pages_;
  GuardedPages shared_pages_;
  std::byte* stacks_;
  std::vector<Thread> threads_;
  std::array<Warp, kMaxWarps> warps_;
  std::array<ThreadBarrier, 16> barriers_;
  Fibre host_;

  const Launch* launch_ = nullptr;
  Running place_;
  size_t warp_count_ = 0;
  int alive_ = 0;
  uint64_t seed_ = 0;
  uint64_t choices_ = 0;
  Extent last_global_;
  Stop stop_ = Stop::kAtEnd;
  int paused_thread_ = -1;
  bool waited_ = false;
  bool lets_next_start_ = false;
  Waiters held_threads_{};
  const char* kernel_name_ = nullptr;
  std::string fault_;
};

}  // namespace dunlin::cuda::emulator
