#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "base/error.h"

namespace dunlin {

// A refusal with its HTTP status and the request field at fault. A plain Error is a 400 without a field.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string param = {})
      : Error(message), status_(status), param_(std::move(param)) {}

  int status() const { return status_; }
  const std::string& param() const { return param_; }

 private:
  int status_;
  std::string param_;
};

// A prompt and its reply do not fit. Agents know this error by each protocol's own words, and then shorten their
// history.
class ContextOverflow : public ApiError {
 public:
  ContextOverflow(const std::string& message, std::string param, size_t needed, int limit)
      : ApiError(400, message, std::move(param)), needed_(needed), limit_(limit) {}

  size_t needed() const { return needed_; }
  int limit() const { return limit_; }

 private:
  size_t needed_;
  int limit_;
};

template <class... Args>
[[noreturn]] void refuse(std::string param, fmt::format_string<Args...> format, Args&&... args) {
  throw ApiError(400, fmt::format(format, std::forward<Args>(args)...), std::move(param));
}

}  // namespace dunlin
