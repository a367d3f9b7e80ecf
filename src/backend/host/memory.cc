#include "backend/host/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"

namespace dunlin::host {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMappingBytes = size_t{1} << 30;

}  // namespace

Arena::~Arena() {
  for (const Mapping& mapping : mappings_) {
    ASAN_UNPOISON_MEMORY_REGION(mapping.start, mapping.bytes);
    munmap(mapping.start, mapping.bytes);
  }
}

void* Arena::allocate_bytes(size_t bytes) {
  // A spare line after each allocation lets AddressSanitizer see overruns.
  const size_t padded = round_up(bytes, kCacheLine) + kCacheLine;
  if (mappings_.empty() || used_ + padded > mappings_.back().bytes) {
    const size_t size = std::max(kMappingBytes, round_up(padded, kHugePage));
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      fail("cannot allocate {}: {}", log::readable_bytes(size), std::generic_category().message(errno));
    }
    madvise(start, size, MADV_HUGEPAGE);
    mappings_.push_back({static_cast<uint8_t*>(start), size});
    used_ = 0;
  }
  uint8_t* start = mappings_.back().start + used_;
  used_ += padded;
  ASAN_POISON_MEMORY_REGION(start + bytes, padded - bytes);
  return start;
}

}  // namespace dunlin::host
