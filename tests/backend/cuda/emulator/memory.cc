#include "backend/cuda/emulator/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/cuda/emulator/machine.h"
#include "base/error.h"
#include "base/numbers.h"

namespace dunlin::cuda::emulator {
namespace {

constexpr size_t kGuardBytes = 64 << 10;  // whole pages on every system
constexpr size_t kPoisonFileBytes = 16 << 20;
constexpr size_t kAllocationAlignment = 256;

const std::vector<uint16_t>& poison_run() {
  static const std::vector<uint16_t> run(kGuardBytes / 2, kPoison);
  return run;
}

void* map(void* place, size_t bytes, int protection, int flags, int file) {
  place = mmap(place, bytes, protection, flags | MAP_NORESERVE, file, 0);
  if (place == MAP_FAILED) fail("the emulator cannot map {} bytes: {}", bytes, std::strerror(errno));
  return place;
}

int poison_file() {
  static const int file = [] {
    const int created = static_cast<int>(syscall(SYS_memfd_create, "poison", 1));
    for (size_t done = 0; done < kPoisonFileBytes; done += kGuardBytes) {
      if (write(created, poison_run().data(), kGuardBytes) != kGuardBytes) {
        fail("the emulator cannot write to memory: {}", std::strerror(errno));
      }
    }
    return created;
  }();
  return file;
}

struct Allocation {
  Extent extent;
  std::unique_ptr<GuardedPages> pages;
};

struct Allocations {
  std::mutex mutex;
  std::map<uintptr_t, Allocation> by_end;
  uint64_t device_bytes = 0;
  int accesses = 0;

  void allow_access(bool allowed) {
    for (const auto& [end, allocation] : by_end) {
      if (allocation.extent.space == Space::kDevice) allocation.pages->allow_access(allowed);
    }
  }
};

Allocations& allocations() {
  static auto& all = *new Allocations;  // outlives every owner of device memory
  return all;
}

}  // namespace

void poison(void* place, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kGuardBytes) {
    std::memcpy(static_cast<uint8_t*>(place) + done, poison_run().data(), std::min(kGuardBytes, bytes - done));
  }
}

GuardedPages::GuardedPages(size_t bytes)
    : bytes_(round_up(bytes, kGuardBytes)),
      start_(static_cast<uint8_t*>(map(nullptr, bytes_ + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1)) +
             kGuardBytes) {
  for (size_t done = 0; done < bytes_; done += kPoisonFileBytes) {
    map(start_ + done, std::min(kPoisonFileBytes, bytes_ - done), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
        poison_file());
  }
}

GuardedPages::~GuardedPages() {
  ASAN_UNPOISON_MEMORY_REGION(start_, std::min(bytes_, kPoisonFileBytes));
  if (bytes_ > 0) ASAN_UNPOISON_MEMORY_REGION(start_ + bytes_ - kGuardBytes, kGuardBytes);
  munmap(start_ - kGuardBytes, bytes_ + 2 * kGuardBytes);
}

uint8_t* GuardedPages::place(size_t bytes, size_t alignment) {
  const size_t offset = bytes_ - round_up(bytes, alignment);
  // Only the ends of a large allocation are marked, as the marks take memory.
  ASAN_UNPOISON_MEMORY_REGION(start_, std::min(bytes_, kPoisonFileBytes));
  ASAN_POISON_MEMORY_REGION(start_, offset);
  ASAN_POISON_MEMORY_REGION(start_ + offset + bytes, bytes_ - offset - bytes);
  return start_ + offset;
}

void GuardedPages::allow_access(bool allowed) {
  mprotect(start_, bytes_, allowed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

DeviceAccess::DeviceAccess() {
  const std::lock_guard lock(allocations().mutex);
  if (allocations().accesses++ == 0) allocations().allow_access(true);
}

DeviceAccess::~DeviceAccess() {
  const std::lock_guard lock(allocations().mutex);
  if (--allocations().accesses == 0) allocations().allow_access(false);
}

void* allocate(Space space, size_t bytes) {
  if (bytes == 0) return nullptr;
  Allocations& all = allocations();
  const std::lock_guard lock(all.mutex);
  if (space == Space::kDevice && all.device_bytes + bytes > machine().memory_bytes) {
    fail("CUDA failed while allocating {} bytes of GPU memory: out of memory (cudaErrorMemoryAllocation)", bytes);
  }
  auto pages = std::make_unique<GuardedPages>(bytes);
  uint8_t* place = pages->place(bytes, kAllocationAlignment);
  if (space == Space::kDevice) pages->allow_access(all.accesses > 0);
  const auto start = reinterpret_cast<uintptr_t>(place);
  all.by_end[start + bytes] = {{space, start, start + bytes}, std::move(pages)};
  if (space == Space::kDevice) all.device_bytes += bytes;
  return place;
}

void release(void* place) {
  if (place == nullptr) return;
  Allocations& all = allocations();
  const std::lock_guard lock(all.mutex);
  const auto found = all.by_end.upper_bound(reinterpret_cast<uintptr_t>(place));
  const Extent& extent = found->second.extent;
  if (extent.space == Space::kDevice) all.device_bytes -= extent.end - extent.start;
  all.by_end.erase(found);
}

uint64_t device_bytes_in_use() {
  const std::lock_guard lock(allocations().mutex);
  return allocations().device_bytes;
}

Extent extent_of(const void* place) {
  Allocations& all = allocations();
  const std::lock_guard lock(all.mutex);
  const auto found = all.by_end.upper_bound(reinterpret_cast<uintptr_t>(place));
  return found != all.by_end.end() && found->second.extent.holds(place, 1) ? found->second.extent : Extent{};
}

}  // namespace dunlin::cuda::emulator
