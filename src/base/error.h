#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace dunlin {

// A failure that a user can act on. Its message names the file or setting, and the remedy where there is one.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace dunlin
