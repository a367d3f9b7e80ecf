#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace dunlin::host {

// Zeroed memory on huge pages, which takes up room only where it is touched. It lives as long as the arena.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Aligned to a cache line.
  template <class T = uint8_t>
  T* allocate(size_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 private:
  struct Mapping {
    uint8_t* start;
    size_t bytes;
  };

  void* allocate_bytes(size_t bytes);

  std::vector<Mapping> mappings_;
  size_t used_ = 0;  // of the last mapping
};

}  // namespace dunlin::host
