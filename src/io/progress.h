#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace dunlin {

// Progress on stderr: one line that is redrawn on a terminal, and otherwise a log line every five seconds.
class Progress {
 public:
  enum class Unit { kBytes, kRequests };

  Progress(std::string label, Unit unit, int64_t done, int64_t total, bool shown);
  ~Progress();

  // Safe from any thread. A negative amount takes back work that must be done again.
  void advance(int64_t amount);

 private:
  using Clock = std::chrono::steady_clock;

  std::string describe(Clock::time_point now) const;

  const std::string label_;
  const Unit unit_;
  const int64_t done_at_start_, total_;
  const bool shown_, on_terminal_;
  const Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  int64_t done_;
  Clock::time_point last_shown_ = start_;
};

}  // namespace dunlin
