#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace dunlin::cuda {

// Owns device memory until it is destroyed. Any thread may allocate.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  // A counting arena touches no device and returns null pointers: building on one measures a plan exactly.
  enum class Kind { kDevice, kCounting };

  explicit Arena(Kind kind = Kind::kDevice) : kind_(kind) {}

  // Takes this much in one piece, for the allocations that follow. Without it each is a piece of its own.
  void reserve(size_t bytes);

  template <class T>
  T* allocate(size_t count) {
    return static_cast<T*>(take(count * sizeof(T), false));
  }

  // Cleared by the time it returns.
  template <class T>
  T* zeros(size_t count) {
    return static_cast<T*>(take(count * sizeof(T), true));
  }

  size_t used_bytes() const { return used_; }

 private:
  void* take(size_t bytes, bool cleared);

  Kind kind_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<void>> pieces_;
  size_t reserved_end_ = 0;
  size_t reserved_start_ = 0;
  size_t used_ = 0;
};

}  // namespace dunlin::cuda
