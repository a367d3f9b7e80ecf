#include "backend/cuda/arena.h"

#include <algorithm>
#include <stdexcept>

#include "backend/cuda/runtime.h"
#include "base/numbers.h"

namespace dunlin::cuda {

void Arena::reserve(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (kind_ == Kind::kDevice) pieces_.push_back(allocate_on_device(bytes));
  reserved_start_ = used_;
  reserved_end_ = used_ + bytes;
}

void* Arena::take(size_t bytes, bool cleared) {
  const std::lock_guard lock(mutex_);
  const size_t start = used_;
  used_ += round_up(bytes, kAlignment);
  if (kind_ == Kind::kCounting || bytes == 0) return nullptr;

  void* place = nullptr;
  if (reserved_end_ == 0) {
    place = pieces_.emplace_back(allocate_on_device(bytes)).get();
  } else if (used_ <= reserved_end_) {
    place = static_cast<uint8_t*>(pieces_.back().get()) + (start - reserved_start_);
  } else {
    throw std::logic_error("the GPU back end needs more memory than it planned");
  }
  if (cleared) {
    Stream stream;
    stream.fill(place, 0, bytes);
    stream.wait();
  }
  return place;
}

}  // namespace dunlin::cuda
