#pragma once

#include <numeric>
#include <vector>

namespace dunlin {

// Hands out the numbers of pages or slots. The last one returned is the next one out, so a quiet server keeps
// touching the same memory.
class IdPool {
 public:
  explicit IdPool(int count) : free_(count) { std::iota(free_.rbegin(), free_.rend(), 0); }

  int available() const { return static_cast<int>(free_.size()); }

  int take() {
    const int id = free_.back();
    free_.pop_back();
    return id;
  }

  void give_back(int id) { free_.push_back(id); }

 private:
  std::vector<int> free_;
};

}  // namespace dunlin
