#pragma once

#include "backend/cuda/hardware/mma.cuh"

namespace dunlin::cuda {

namespace emulator {

struct WgmmaForm {
  int width = 0;
  Half type = Half::kBf16;
  bool transposed_b = false;
  bool add = true;
  uint64_t a_tile = 0;  // 0 if A is in registers
  uint64_t b_tile = 0;

  bool operator==(const WgmmaForm&) const = default;
};

struct WgmmaRegisters {
  Sums* c = nullptr;
  Fragment a{};
  const Fragment* named_a = nullptr;  // which must stay as it is until the wait; null for a temporary
};

void wgmma(const WgmmaForm& form, const WgmmaRegisters& registers, Site site);
void wait_for_wgmma(int pending, Site site);
void set_registers(int count, Site site);

}  // namespace emulator

constexpr int kWarpgroupSize = 128;

inline bool has_wgmma() { return architecture() == 90; }

inline uint64_t swizzled_tile(const void* start, int stride_bytes = 1024, int leading_bytes = 16,
                              Site site = Site::current()) {
  return (shared_address(start, site) & 0x3FFFF) >> 4 | static_cast<uint64_t>(leading_bytes >> 4) << 16 |
         static_cast<uint64_t>(stride_bytes >> 4) << 32 | uint64_t{1} << 62;
}

void begin_wgmma(Site site = Site::current());
void commit_wgmma(Site site = Site::current());
template <int kPending>
void wait_for_wgmma(Site site = Site::current()) {
  emulator::wait_for_wgmma(kPending, site);
}

inline void pin_registers(Sums& /*sums*/) {}
inline void pin_registers(Fragment& /*words*/) {}

template <int kCount>
void release_registers(Site site = Site::current()) {
  emulator::set_registers(kCount, site);
}
template <int kCount>
void claim_registers(Site site = Site::current()) {
  emulator::set_registers(kCount, site);
}

constexpr bool is_wgmma_width(int n) { return n == 16 || (n % 32 == 0 && n <= 160); }

template <int kN, Half kType = Half::kBf16, bool kTransposedB = false>
void wgmma(Sums* c, const Fragment& a, uint64_t b, bool add = true, Site site = Site::current()) {
  static_assert(is_wgmma_width(kN));
  emulator::wgmma({kN, kType, kTransposedB, add, 0, b}, {c, a, &a}, site);
}

template <int kN, Half kType = Half::kBf16, bool kTransposedB = false>
void wgmma(Sums* c, const Fragment&& a, uint64_t b, bool add = true, Site site = Site::current()) {
  static_assert(is_wgmma_width(kN));
  emulator::wgmma({kN, kType, kTransposedB, add, 0, b}, {c, a}, site);
}

template <int kN, Half kType = Half::kBf16, bool kTransposedB = false>
void wgmma(Sums* c, uint64_t a, uint64_t b, bool add = true, Site site = Site::current()) {
  static_assert(is_wgmma_width(kN));
  emulator::wgmma({kN, kType, kTransposedB, add, a, b}, {c}, site);
}

}  // namespace dunlin::cuda
