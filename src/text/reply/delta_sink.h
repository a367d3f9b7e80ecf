#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply_delta.h"

namespace dunlin::reply {

// Adds to a list of deltas. It joins neighbouring pieces of one kind, and leaves alone what the list already had.
class DeltaSink {
 public:
  explicit DeltaSink(std::vector<ReplyDelta>& deltas) : deltas_(deltas), first_(deltas.size()) {}

  void piece(ReplyDelta::Kind kind, std::string_view text) {
    if (text.empty()) return;
    if (deltas_.size() == first_ || deltas_.back().kind != kind) deltas_.push_back({kind, {}});
    deltas_.back().text += text;
  }

  void start_call(std::string_view name) { deltas_.push_back({ReplyDelta::Kind::kCallStart, std::string(name)}); }
  void arguments(std::string_view text) { piece(ReplyDelta::Kind::kArguments, text); }
  void end_call() { deltas_.push_back({ReplyDelta::Kind::kCallEnd, {}}); }
  void drop_call(std::string_view why) { deltas_.push_back({ReplyDelta::Kind::kCallDropped, std::string(why)}); }

 private:
  std::vector<ReplyDelta>& deltas_;
  size_t first_;
};

}  // namespace dunlin::reply
