#include "server/reply_text.h"

#include <utility>

#include "base/log.h"

namespace dunlin {

ReplyText::ReplyText(Detokenizer detokenizer, ReplySyntax syntax, bool parallel_calls)
    : detokenizer_(std::move(detokenizer)), parser_(std::move(syntax)), parallel_calls_(parallel_calls) {}

bool ReplyText::push(TokenId token, std::vector<ReplyDelta>& deltas) {
  const bool was_reasoning = parser_.in_reasoning();
  parser_.push(detokenizer_.push(token, parser_.in_tool_block()), parsed_);
  release(deltas);
  return was_reasoning || parser_.in_reasoning();
}

void ReplyText::finish(std::vector<ReplyDelta>& deltas) {
  parser_.push(detokenizer_.finish(), parsed_);
  parser_.finish(parsed_);
  release(deltas);
}

void ReplyText::release(std::vector<ReplyDelta>& deltas) {
  using enum ReplyDelta::Kind;
  for (ReplyDelta& delta : parsed_) {
    if (made_last_call_) break;
    made_last_call_ = delta.kind == kCallEnd && !parallel_calls_;
    if (delta.kind == kCallDropped) log::warning("Dropped a tool call: {}", delta.text);
    const bool is_piece = delta.kind == kReasoning || delta.kind == kContent || delta.kind == kArguments;
    if (is_piece && !deltas.empty() && deltas.back().kind == delta.kind) {
      deltas.back().text += delta.text;
    } else {
      deltas.push_back(std::move(delta));
    }
  }
  parsed_.clear();
}

}  // namespace dunlin
