#include "backend/cuda/emulator/block.h"

#include <fmt/ranges.h>

#include <bit>
#include <cstdlib>
#include <map>

#include "backend/cuda/emulator/machine.h"
#include "base/error.h"
#include "base/numbers.h"

namespace dunlin::cuda::emulator {
namespace {

// Not a power of two, so that the lanes' frames fall in different cache sets.
constexpr size_t kStackBytes = (128 << 10) + 576;
constexpr int kSharedAlignment = 1024;

uint32_t lane_bit() { return 1U << running.thread % kWarpSize; }

// The first of `lanes` from `start` on, wrapping round.
int next_lane(uint32_t lanes, int start) { return (start + std::countr_zero(std::rotr(lanes, start))) % kWarpSize; }

}  // namespace

Running running;
Block* Block::current_ = nullptr;

Block::Block()
    : in_flight(kMaxSharedBytes),
      seen_by_wgmma(kMaxSharedBytes / sizeof(Piece)),
      stack_pages_(kMaxThreads * kStackBytes),
      shared_pages_(kMaxSharedBytes),
      stacks_(reinterpret_cast<std::byte*>(stack_pages_.place(kMaxThreads * kStackBytes, 64))),
      threads_(kMaxThreads) {}

void Block::start(const Launch& launch, Grid index, uint64_t seed) {
  const LaunchShape& shape = launch.shape;
  launch_ = &launch;
  place_ = {machine().architecture, 0, index, shape, shared_pages_.place(shape.shared_bytes, kSharedAlignment)};
  poison(place_.shared, shape.shared_bytes);
  warp_count_ = divide_up(shape.threads, kWarpSize);
  alive_ = shape.threads;
  seed_ = seed;
  choices_ = 0;
  last_global_ = {};
  paused_thread_ = -1;
  waited_ = lets_next_start_ = false;
  held_threads_ = {};
  kernel_name_ = nullptr;
  fault_.clear();
  barriers_ = {};
  phase_barriers.clear();
  proxy_fences_at_start = ++proxy_fences;
  for (int i = 0; i < shape.threads; ++i) {
    Thread& fresh = threads_[i];
    fresh.fibre.restart({stacks_ + i * kStackBytes, kStackBytes}, thread_main);
    fresh.copies.clear();
    fresh.copy_groups.clear();
  }
  int left = shape.threads;
  for (Warp& fresh : warps()) {
    fresh.alive = fresh.ready = kAllLanes >> std::max(kWarpSize - left, 0);
    fresh.joined = fresh.registers = 0;
    fresh.wgmma_begun = false;
    fresh.wgmmas.clear();
    fresh.wgmma_groups.clear();
    left -= kWarpSize;
  }
}

void Block::run(Stop stop) {
  stop_ = stop;
  for (size_t i = 0; i < warp_count_; ++i) warps_[i].ready |= std::exchange(held_threads_[i], 0);
  const int first = paused_thread_ >= 0 ? std::exchange(paused_thread_, -1) : any_ready_thread();
  if (first >= 0) {
    current_ = this;
    running = place_;
    running.thread = first;
    running.pauses_after_atomic = stop == Stop::kAtAtomic;
    host_.switch_to(threads_[first].fibre);
    current_ = nullptr;
    running = {};
  }
  if (!fault_.empty()) fail("{}, {}", describe(), fault_);
  if (alive_ > 0 && paused_thread_ < 0 && held_threads_ == Waiters{}) {
    fail("{} is deadlocked: {}", describe(), describe_deadlock());
  }
}

void Block::run_early(bool every_thread) { run(every_thread ? Stop::kAtEveryWait : Stop::kAtFirstWait); }

void Block::run_to_atomic() { run(Stop::kAtAtomic); }

void Block::finish() {
  run(Stop::kAtEnd);
  check_ending();
}

void Block::pause() {
  paused_thread_ = running.thread;
  switch_to(-1);
}

void Block::pause_if_global(const void* place) {
  if (extent_of(place).space != Space::kOrdinary) pause();
}

void Block::thread_main() {
  Block& block = current();
  block.thread().fibre.entered();
  const Launch& launch = *block.launch_;
  launch.kernel.call(launch.kernel.function, launch.arguments.data());
  block.end_thread();
}

void Block::end_thread() {
  warp().alive &= ~lane_bit();
  warp().ready &= ~lane_bit();
  --alive_;
  if (barriers_[0].arrived > 0) open_if_complete(barriers_[0]);
  yield();
}

int Block::any_ready_thread() {
  std::array<int, kMaxWarps> candidates;
  int count = 0;
  for (size_t i = 0; i < warp_count_; ++i) {
    if (warps_[i].ready != 0) candidates[count++] = static_cast<int>(i);
  }
  if (count == 0) return -1;
  const uint64_t bits = random_bits(seed_, choices_++);
  const int chosen = candidates[(bits >> 32) % count];
  return chosen * kWarpSize + next_lane(warps_[chosen].ready, static_cast<int>(bits % kWarpSize));
}

void Block::switch_to(int thread) {
  if (thread == running.thread) return;
  Fibre& from = this->thread().fibre;
  if (thread >= 0) running.thread = thread;
  from.switch_to(thread < 0 ? host_ : threads_[thread].fibre);
}

void Block::yield() {
  const uint32_t ready = warp().ready;
  const int lane = running.thread % kWarpSize;
  switch_to(ready != 0 ? running.thread - lane + next_lane(ready, lane) : any_ready_thread());
}

void Block::join_warp(WarpStep step, void* operands, Site site) {
  Warp& own = warp();
  if (own.joined == 0) {
    own.step = step;
    own.site = site;
  } else if (own.step != step || own.site.line() != site.line()) {
    fault(site, "the warp's other lanes are in a different warp-wide call, at line {}", own.site.line());
  }
  own.operands[running.thread % kWarpSize] = operands;
  own.joined |= lane_bit();
  if (own.joined == kAllLanes) {
    step(own.operands.data());
    own.joined = 0;
    own.ready = kAllLanes;
    return;
  }
  own.ready &= ~lane_bit();
  yield();
}

void Block::sleep(Waiters& waiters, Site site) {
  thread().waits_at = site;
  waiters[running.thread / kWarpSize] |= lane_bit();
  warp().ready &= ~lane_bit();
  yield();
}

void Block::wake(Waiters& waiters) {
  for (size_t i = 0; i < warp_count_; ++i) warps_[i].ready |= std::exchange(waiters[i], 0);
  switch_to(any_ready_thread());
}

void Block::open_if_complete(ThreadBarrier& barrier) {
  if (barrier.arrived < (barrier.expected > 0 ? barrier.expected : alive_)) return;
  barrier.arrived = 0;
  barrier.any_when_opened = std::exchange(barrier.any, false);
  wake(barrier.waiters);
}

bool Block::meet(int barrier, int threads, bool waits, bool condition, Site site) {
  ThreadBarrier& met = barriers_[barrier];
  if (met.arrived > 0 && met.expected != threads) {
    fault(site, "barrier {} is for {} threads here, and for {} elsewhere", barrier, threads, met.expected);
  }
  met.expected = threads;
  met.any |= condition;
  if (++met.arrived < (threads > 0 ? threads : alive_)) {
    if (waits) sleep(met.waiters, site);
  } else {
    open_if_complete(met);
  }
  return met.any_when_opened;
}

void Block::wait_for_earlier(Site site) {
  if (kernel_name_ == nullptr) kernel_name_ = site.function_name();
  waited_ = true;
  if (stop_ == Stop::kAtEveryWait) sleep(held_threads_, site);
  if (stop_ == Stop::kAtFirstWait) pause();
}

void Block::let_next_start(Site site) {
  if (kernel_name_ == nullptr) kernel_name_ = site.function_name();
  lets_next_start_ = true;
}

uint32_t Block::shared_offset(const void* place, size_t bytes, size_t alignment, Site site) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(place) - reinterpret_cast<uintptr_t>(place_.shared);
  const size_t size = place_.shape.shared_bytes;
  if (offset > size || bytes > size - offset) {
    fault(site, "{} bytes at {} are outside the {} bytes of shared memory", bytes, static_cast<intptr_t>(offset), size);
  }
  if ((offset & (alignment - 1)) != 0) fault(site, "shared offset {} is not aligned to {} bytes", offset, alignment);
  return offset;
}

void Block::check_global(const void* place, size_t bytes, Site site) {
  if (reinterpret_cast<uintptr_t>(place) % 16 != 0 || bytes % 16 != 0) {
    fault(site, "{} bytes at {} are not aligned to 16 bytes", bytes, place);
  }
  if (last_global_.holds(place, bytes)) return;
  last_global_ = extent_of(place);
  if (!last_global_.holds(place, bytes)) fault(site, "{} bytes at {} are outside every allocation", bytes, place);
}

std::string Block::describe() const {
  return fmt::format("the kernel {}launched at {}, block ({}, {}, {})",
                     kernel_name_ != nullptr ? fmt::format("`{}`, ", kernel_name_) : "",
                     emulator::describe(launch_->kernel.launched_at), place_.block.x, place_.block.y, place_.block.z);
}

void Block::record_fault(Site site, const std::string& message) {
  fault_ =
      fmt::format("thread {}{}: {}", running.thread, site.line() > 0 ? " at " + emulator::describe(site) : "", message);
}

void Block::abandon() {
  switch_to(-1);
  std::abort();
}

std::string Block::describe_deadlock() const {
  std::vector<std::string> parts;
  std::map<std::string, std::map<size_t, int>> sleepers;
  for (size_t i = 0; i < warp_count_; ++i) {
    const Warp& stuck = warps_[i];
    if (stuck.joined != 0) {
      parts.push_back(
          fmt::format("warp {} is missing lanes {:#010x} at {}", i, ~stuck.joined, emulator::describe(stuck.site)));
    }
    for (uint32_t lanes = stuck.alive & ~stuck.joined; lanes != 0; lanes &= lanes - 1) {
      ++sleepers[emulator::describe(threads_[i * kWarpSize + std::countr_zero(lanes)].waits_at)][i];
    }
  }
  for (const auto& [site, lanes] : sleepers) parts.push_back(fmt::format("{} (warp: lanes) wait at {}", lanes, site));
  return fmt::to_string(fmt::join(parts, "; "));
}

void Block::check_ending() const {
  if (!waited_) fail("{} ended without wait_for_earlier_kernels()", describe());
  for (const PhaseBarrier& barrier : phase_barriers) {
    const auto is_bulk = [](const PhaseBarrier::Delivery& delivery) { return delivery.thread == nullptr; };
    if (std::ranges::any_of(barrier.deliveries, is_bulk)) {
      fail("{} ended with a bulk copy in flight, to the barrier from {}", describe(),
           emulator::describe(barrier.made_at));
    }
  }
  for (size_t i = 0; i < warp_count_; ++i) {
    if (!warps_[i].wgmmas.empty()) {
      fail("{} ended without waiting for the wgmma at {}", describe(), emulator::describe(warps_[i].wgmmas[0].site));
    }
    if (warps_[i].wgmma_groups.ended != warps_[i / 4 * 4].wgmma_groups.ended) {
      fail("{}: the warps of warpgroup {} issued different numbers of wgmma", describe(), i / 4);
    }
  }
}

}  // namespace dunlin::cuda::emulator
