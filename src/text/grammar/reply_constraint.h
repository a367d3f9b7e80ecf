#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/token_constraint.h"
#include "text/grammar/grammar.h"
#include "text/grammar/vocabulary.h"
#include "text/reply_syntax.h"

namespace dunlin::grammar {

// What every call starts with, or nothing.
constexpr std::string_view call_marker(Markup calls) {
  return calls == Markup::kMiniMaxM3 ? kM3Marker : calls == Markup::kQwen3 ? "<tool_call>" : "";
}

// The compiled rules of a request, which its replies share.
struct ReplyPlan {
  std::shared_ptr<const Vocabulary> vocabulary;
  ReplySyntax syntax;
  std::vector<TokenId> stop_tokens;
  std::optional<int> thinking_budget;

  Grammar content;  // null if it is free
  bool content_has_markup = false;

  Grammar calls;  // null if they are free or banned
  bool bans_calls = false;
  bool must_call = false;

  bool fixes_answer() const { return content || must_call; }
};

// Follows a reply through its reasoning, as ReplyParser does, and then through the grammar of its content or calls.
std::unique_ptr<TokenConstraint> make_reply_constraint(std::shared_ptr<const ReplyPlan> plan);

}  // namespace dunlin::grammar
