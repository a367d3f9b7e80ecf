#include "text/constraint_compiler.h"

#include <algorithm>
#include <optional>
#include <string>

#include "base/error.h"

namespace dunlin {
namespace {

// Keeps a reply from calling tools, and closes its reasoning when the budget is spent.
class PlainConstraint : public TokenConstraint {
 public:
  PlainConstraint(Tokenizer tokenizer, const ReplySyntax& syntax, std::optional<TokenId> banned,
                  std::optional<int> budget)
      : tokenizer_(std::move(tokenizer)), tags_(think_tags(syntax.reasoning)), banned_(banned), budget_(budget) {
    if (syntax.start == ReplyStart::kReasoning) text_ = tags_.open;
    if (syntax.start == ReplyStart::kContent) budget_.reset();
  }

  bool restrict_next(std::span<uint32_t> allowed) override {
    if (budget_ && text_.starts_with(tags_.open) && *budget_ <= 0) {
      const TokenId close = tokenizer_.encode(tags_.close.substr(forced_), false).front();
      forced_ += tokenizer_.token_bytes(close).size();
      std::ranges::fill(allowed, 0);
      allowed[close / 32] = 1U << (close % 32);
      return true;
    }
    if (!banned_) return false;
    std::ranges::fill(allowed, ~0U);
    allowed[*banned_ / 32] &= ~(1U << (*banned_ % 32));
    return true;
  }

  void accept(TokenId token) override {
    if (!budget_) return;
    if (text_.starts_with(tags_.open)) --*budget_;
    const size_t from = text_.size() - std::min(text_.size(), tags_.close.size());
    text_ += tokenizer_.token_bytes(token);
    if (text_.find(tags_.close, from) != std::string::npos) budget_.reset();
  }

 private:
  Tokenizer tokenizer_;
  ThinkTags tags_;
  std::optional<TokenId> banned_;
  std::optional<int> budget_;
  std::string text_;
  size_t forced_ = 0;
};

}  // namespace

bool needs_grammar(const ReplyRules& rules, const ReplySyntax& syntax) {
  if (rules.content.kind != ContentFormat::Kind::kFree || rules.tool_choice == ToolChoice::kRequired) return true;
  return rules.tool_choice == ToolChoice::kAuto && syntax.tools &&
         std::ranges::any_of(*syntax.tools, [](const Tool& tool) { return tool.strict.value_or(false); });
}

struct ConstraintCompiler::State {
  Tokenizer tokenizer;
};

ConstraintCompiler::ConstraintCompiler(Tokenizer tokenizer, int /*vocab_size*/)
    : state_(std::make_unique<State>(std::move(tokenizer))) {}

ConstraintCompiler::~ConstraintCompiler() = default;

ConstraintFactory ConstraintCompiler::compile(const ReplyRules& rules, const ReplySyntax& syntax,
                                              const std::vector<TokenId>& /*stop_tokens*/) const {
  if (needs_grammar(rules, syntax)) fail("Response formats, and forced or strict tools, are not supported yet.");
  std::optional<TokenId> banned;
  if (rules.tool_choice == ToolChoice::kNone && syntax.calls != Markup::kNone) {
    banned = state_->tokenizer.added_token(syntax.calls == Markup::kMiniMaxM3 ? kM3Marker : "<tool_call>");
  }
  if (rules.thinking_budget && syntax.reasoning == Markup::kNone) {
    fail("A thinking budget needs a model that reasons. Start the server with --reasoning-parser.");
  }
  if (!banned && !rules.thinking_budget) return {};
  return [tokenizer = state_->tokenizer, syntax, banned, budget = rules.thinking_budget] {
    return std::make_unique<PlainConstraint>(tokenizer, syntax, banned, budget);
  };
}

}  // namespace dunlin
