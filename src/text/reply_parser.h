#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/reply_delta.h"
#include "text/reply_syntax.h"

namespace dunlin {

// Splits one reply into reasoning, content and tool calls as its text arrives, in linear time. However the text is cut,
// the joined deltas are the same. It holds back only what may still become markup. No text makes it throw.
class ReplyParser {
 public:
  explicit ReplyParser(ReplySyntax syntax);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Appends what `text` releases. Joined, the texts are valid UTF-8, but a cut may fall inside a character.
  void push(std::string_view text, std::vector<ReplyDelta>& deltas);

  // Appends what was held back. Call it when the reply ends.
  void finish(std::vector<ReplyDelta>& deltas);

  bool in_reasoning() const;

  // There, special tokens such as <filename> are part of the text.
  bool in_tool_block() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dunlin
