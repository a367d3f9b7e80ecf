#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/detokenizer.h"
#include "text/reply_parser.h"

namespace dunlin {

// Turns one choice's tokens into deltas, and ends it where its text says so.
class ReplyText {
 public:
  ReplyText(Detokenizer detokenizer, ReplySyntax syntax, bool parallel_calls);

  // These append to `deltas`, and join pieces of one kind. push() says whether the token belongs to the reasoning.
  bool push(TokenId token, std::vector<ReplyDelta>& deltas);
  void finish(std::vector<ReplyDelta>& deltas);

  // After a stop string, or the one call allowed. Later tokens are not part of the reply.
  bool has_ended() const { return made_last_call_ || stop_string(); }
  const std::optional<std::string>& stop_string() const { return detokenizer_.stopped_by(); }

 private:
  void release(std::vector<ReplyDelta>& deltas);

  Detokenizer detokenizer_;
  ReplyParser parser_;
  std::vector<ReplyDelta> parsed_;
  bool parallel_calls_;
  bool made_last_call_ = false;
};

}  // namespace dunlin
