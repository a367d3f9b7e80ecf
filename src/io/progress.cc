#include "io/progress.h"

#include <unistd.h>

#include <cstdio>

#include "base/log.h"

namespace dunlin {
namespace {

using namespace std::chrono_literals;

// The cursor rests at the start of the line, and a narrow terminal cuts the line instead of wrapping it.
void redraw(std::string_view line) { fmt::print(stderr, "\x1b[?7l\x1b[K{}\r\x1b[?7h", line); }

}  // namespace

Progress::Progress(std::string label, Unit unit, int64_t done, int64_t total, bool shown)
    : label_(std::move(label)),
      unit_(unit),
      done_at_start_(done),
      total_(total),
      shown_(shown),
      on_terminal_(isatty(STDERR_FILENO) != 0),
      done_(done) {}

Progress::~Progress() {
  if (shown_ && on_terminal_) std::fputs("\x1b[K", stderr);
}

void Progress::advance(int64_t amount) {
  if (!shown_) return;
  const std::scoped_lock lock(mutex_);
  done_ += amount;
  const Clock::time_point now = Clock::now();
  if (now - last_shown_ < (on_terminal_ ? 200ms : 5000ms)) return;
  last_shown_ = now;
  if (on_terminal_) {
    redraw(describe(now));
  } else {
    log::info("{}", describe(now));
  }
}

std::string Progress::describe(Clock::time_point now) const {
  const double rate = static_cast<double>(done_ - done_at_start_) / std::chrono::duration<double>(now - start_).count();
  std::string line = fmt::format("{}: {}%, ", label_, total_ > 0 ? 100 * done_ / total_ : 100);
  line += unit_ == Unit::kBytes ? fmt::format("{} of {}", log::readable_bytes(done_), log::readable_bytes(total_))
                                : fmt::format("{} of {} requests", done_, total_);
  if (rate <= 0) return line;
  if (unit_ == Unit::kBytes) line += fmt::format(", {}/s", log::readable_bytes(static_cast<uint64_t>(rate)));
  const auto seconds_left = static_cast<int64_t>(static_cast<double>(total_ - done_) / rate);
  return line + fmt::format(", {}:{:02} left", seconds_left / 60, seconds_left % 60);
}

}  // namespace dunlin
