#include <numeric>

#include "backend/cuda/emulator/block.h"
#include "backend/cuda/emulator/machine.h"

namespace dunlin::cuda {

using emulator::Block;
using emulator::gather;
using emulator::Mistake;

namespace {

void meet_by_name(int barrier, int threads, bool waits, Site site) {
  Block& block = Block::current();
  if (barrier < 1 || barrier > 15 || threads <= 0 || threads % kWarpSize != 0 || threads > block_threads()) {
    block.fault(site, "there is no barrier {} for {} threads", barrier, threads);
  }
  if (makes(Mistake::kDropBarrier, site)) return;
  // The hardware counts whole warps.
  gather(0, site);
  block.meet(barrier, threads, waits, false, site);
  gather(0, site);
}

template <class Test>
uint32_t lanes_where(const uint64_t* values, Test test) {
  uint32_t lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) lanes |= uint32_t{test(values[lane])} << lane;
  return lanes;
}

}  // namespace

const uint64_t* emulator::gather(uint64_t value, Site site) {
  const auto step = [](void* const* values) {
    auto& gathered = Block::current().warp().gathered;
    for (int lane = 0; lane < kWarpSize; ++lane) gathered[lane] = *static_cast<uint64_t*>(values[lane]);
  };
  Block& block = Block::current();
  block.join_warp(step, &value, site);
  return block.warp().gathered.data();
}

void emulator::pause_if_global(const void* place) { Block::current().pause_if_global(place); }

void wait_for_earlier_kernels(Site site) { Block::current().wait_for_earlier(site); }
void let_next_kernel_start(Site site) { Block::current().let_next_start(site); }

void sync_block(Site site) {
  if (!makes(Mistake::kDropBarrier, site)) Block::current().meet(0, 0, true, false, site);
}
bool sync_block_any(bool condition, Site site) { return Block::current().meet(0, 0, true, condition, site); }
void sync_threads(int barrier, int threads, Site site) { meet_by_name(barrier, threads, true, site); }
void arrive_threads(int barrier, int threads, Site site) { meet_by_name(barrier, threads, false, site); }

void sync_warp(Site site) { gather(0, site); }

uint32_t ballot(bool condition, Site site) {
  return lanes_where(gather(uint64_t{condition}, site), [](uint64_t value) { return value != 0; });
}

uint32_t lanes_with_same(uint32_t value, Site site) {
  return lanes_where(gather(value, site), [value](uint64_t other) { return other == value; });
}

uint32_t warp_max(uint32_t value, Site site) { return std::ranges::max(std::span(gather(value, site), kWarpSize)); }
uint32_t warp_min(uint32_t value, Site site) { return std::ranges::min(std::span(gather(value, site), kWarpSize)); }

int warp_sum(int value, Site site) {
  const uint64_t* values = gather(value, site);
  return static_cast<int>(std::accumulate(values, values + kWarpSize, uint64_t{0}));
}

}  // namespace dunlin::cuda
