#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"

namespace dunlin::jinja {

// What a rendering may still do. A unit is one expression, one item of a list, or 16 bytes of text.
class Work {
 public:
  explicit Work(int64_t allowed) : left_(allowed) {}

  void spend(size_t units) {
    left_ -= static_cast<int64_t>(units);
    if (left_ < 0) fail("rendering takes too much work for a conversation of this size");
  }

 private:
  int64_t left_;
};

}  // namespace dunlin::jinja
