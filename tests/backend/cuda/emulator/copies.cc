#include "backend/cuda/emulator/block.h"
#include "backend/cuda/emulator/machine.h"

// A copy reads its source and poisons its destination at once, and delivers only when a thread waits for it.
namespace dunlin::cuda {

using emulator::Block;
using emulator::Mistake;
using emulator::PhaseBarrier;
using emulator::running;

namespace {

constexpr size_t kPieceBytes = 16;
constexpr uint64_t kBarrierMark = uint64_t{0xBA221E2} << 32;
constexpr int kMaxCount = (1 << 20) - 1;  // of a barrier's arrivals, and of its bytes

void deliver(Block& block, size_t offset, size_t bytes) {
  std::memcpy(running.shared + offset, block.in_flight.data() + offset, bytes);
}

void deliver_first(Block& block, emulator::Thread& thread, size_t count) {
  for (size_t& next = thread.copy_groups.ended; next < count; ++next) deliver(block, thread.copies[next], kPieceBytes);
}

PhaseBarrier& state_of(Barrier& barrier, Site site) {
  Block& block = Block::current();
  const uint64_t index = barrier.state - kBarrierMark;
  if (index >= block.phase_barriers.size()) block.fault(site, "the barrier is not initialised, or was overwritten");
  return block.phase_barriers[index];
}

void count(PhaseBarrier& barrier, int arrivals, int bytes, Site site) {
  Block& block = Block::current();
  barrier.missing_arrivals -= arrivals;
  barrier.missing_bytes -= bytes;
  if (barrier.missing_arrivals < 0) block.fault(site, "more than the barrier's {} arrivals", barrier.arrivals);
  if (std::abs(barrier.missing_bytes) > kMaxCount) block.fault(site, "the barrier's count of bytes overflows");
  if (barrier.missing_arrivals > 0 || barrier.missing_bytes != 0) return;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.parity ^= 1;
  barrier.due_deliveries = barrier.deliveries.size();
  block.wake(barrier.waiters);
}

void require_bulk_copies(Site site) {
  if (!has_bulk_copies()) Block::current().fault(site, "sm_{} has no bulk copies", architecture());
}

}  // namespace

uint32_t shared_address(const void* place, Site site) {
  return emulator::kSharedBase + Block::current().shared_offset(place, 0, 1, site);
}

uint4 load_once(const void* place, Site site) {
  Block::current().check_global(place, kPieceBytes, site);
  return *static_cast<const uint4*>(place);
}

void copy_async(void* shared, const void* global, bool present, Site site) {
  Block& block = Block::current();
  const uint32_t offset = block.shared_offset(shared, kPieceBytes, kPieceBytes, site);
  const uint4 value = present ? load_once(global, site) : uint4{};
  std::memcpy(block.in_flight.data() + offset, &value, kPieceBytes);
  std::fill_n(static_cast<uint16_t*>(shared), kPieceBytes / 2, emulator::kPoison);
  block.thread().copies.push_back(offset);
}

void commit_copies() {
  emulator::Thread& thread = Block::current().thread();
  thread.copy_groups.ends.push_back(thread.copies.size());
}

void emulator::wait_for_copies(int pending, Site site) {
  if (makes(Mistake::kDropCopyWait, site)) return;
  Block& block = Block::current();
  deliver_first(block, block.thread(), block.thread().copy_groups.due(pending));
}

void init_barrier(Barrier& barrier, int arrivals, Site site) {
  Block& block = Block::current();
  block.shared_offset(&barrier, sizeof(Barrier), alignof(Barrier), site);
  if (arrivals < 1 || arrivals > kMaxCount) block.fault(site, "a barrier cannot count {} arrivals", arrivals);
  barrier.state = kBarrierMark + block.phase_barriers.size();
  block.phase_barriers.push_back({.made_at = site, .arrivals = arrivals, .missing_arrivals = arrivals});
}

void arrive(Barrier& barrier, Site site) { count(state_of(barrier, site), 1, 0, site); }

void arrive_after_copies(Barrier& barrier, Site site) {
  PhaseBarrier& state = state_of(barrier, site);
  emulator::Thread& thread = Block::current().thread();
  state.deliveries.push_back({&thread, 0, thread.copies.size()});
  count(state, 1, 0, site);
}

void wait_for_phase(Barrier& barrier, int parity, Site site) {
  if (makes(Mistake::kDropCopyWait, site)) return;
  Block& block = Block::current();
  PhaseBarrier& state = state_of(barrier, site);
  if (parity != 0 && parity != 1) block.fault(site, "a parity cannot be {}", parity);
  while (state.parity == parity) block.sleep(state.waiters, site);
  const auto due = std::span(state.deliveries).first(std::exchange(state.due_deliveries, 0));
  for (const auto& [thread, offset, size] : due) {
    if (thread != nullptr) {
      deliver_first(block, *thread, size);
    } else {
      deliver(block, offset, size);
    }
  }
  state.deliveries.erase(state.deliveries.begin(), state.deliveries.begin() + std::ssize(due));
}

void arrive_expecting(Barrier& barrier, int bytes, Site site) {
  require_bulk_copies(site);
  count(state_of(barrier, site), 1, -bytes, site);
}

void copy_bulk(void* shared, const void* global, int bytes, Barrier& barrier, Reuse /*reuse*/, Site site) {
  require_bulk_copies(site);
  Block& block = Block::current();
  PhaseBarrier& state = state_of(barrier, site);
  const size_t offset = block.shared_offset(shared, bytes, kPieceBytes, site);
  if (bytes == 0) block.fault(site, "a bulk copy of no bytes");
  block.check_global(global, bytes, site);
  std::memcpy(block.in_flight.data() + offset, global, bytes);
  emulator::poison(shared, bytes);
  state.deliveries.push_back({nullptr, offset, static_cast<size_t>(bytes)});
  count(state, 0, bytes, site);
}

void prefetch_to_l2(const void* global, int bytes, Site site) {
  if (has_bulk_copies()) Block::current().check_global(global, bytes, site);
}

void fence_async_proxy() { ++Block::current().proxy_fences; }

}  // namespace dunlin::cuda
