#pragma once

#include <cstddef>
#include <cstdint>

namespace dunlin::cuda::emulator {

// Repeated, this is NaN in every float format, and as an integer far out of any range.
constexpr uint16_t kPoison = 0x7FFF;

void poison(void* place, size_t bytes);

// Poisoned pages between two that fault. They take no memory until they are written.
class GuardedPages {
 public:
  explicit GuardedPages(size_t bytes);
  ~GuardedPages();
  GuardedPages(const GuardedPages&) = delete;
  GuardedPages& operator=(const GuardedPages&) = delete;

  // The aligned place nearest to the upper guard. ASan refuses the rest of the pages.
  uint8_t* place(size_t bytes, size_t alignment);
  void allow_access(bool allowed);

 private:
  size_t bytes_;
  uint8_t* start_;
};

enum class Space { kOrdinary, kPinned, kDevice };

// Any thread may call these.
void* allocate(Space space, size_t bytes);
void release(void* place);
uint64_t device_bytes_in_use();

// Device memory faults unless one of these exists, so that host code which touches it shows.
struct DeviceAccess {
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
};

// The allocation around an address; empty if it is in ordinary memory.
struct Extent {
  Space space = Space::kOrdinary;
  uintptr_t start = 0;
  uintptr_t end = 0;

  bool holds(const void* place, size_t bytes) const {
    const auto first = reinterpret_cast<uintptr_t>(place);
    return first >= start && first < end && bytes <= end - first;
  }
};
Extent extent_of(const void* place);

}  // namespace dunlin::cuda::emulator
