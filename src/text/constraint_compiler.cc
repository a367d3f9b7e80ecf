#include "text/constraint_compiler.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "text/grammar/reply_constraint.h"
#include "text/grammar/sources.h"

namespace dunlin {
namespace {

using grammar::Grammar;
using grammar::Vocabulary;

// Made by the first thread that needs it.
template <class Value>
class Lazy {
 public:
  template <class Make>
  std::shared_ptr<const Value> get(Make make) {
    const std::lock_guard lock(mutex_);
    if (!value_) value_ = make();
    return value_;
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<const Value> value_;
};

bool has_format(const ReplyRules& rules) { return rules.content.kind != ContentFormat::Kind::kFree; }
bool has_tools(const ReplySyntax& syntax) { return syntax.tools && !syntax.tools->empty(); }

bool calls_need_grammar(const ReplyRules& rules, const ReplySyntax& syntax) {
  if (rules.tool_choice != ToolChoice::kAuto) return rules.tool_choice == ToolChoice::kRequired;
  // A structural tag describes the calls too.
  if (!has_tools(syntax) || rules.content.kind == ContentFormat::Kind::kStructuralTag) return false;
  return (has_format(rules) && syntax.calls != Markup::kNone) ||
         std::ranges::any_of(*syntax.tools, [](const Tool& tool) { return tool.strict.value_or(false); });
}

std::string_view name_of(ContentFormat::Kind kind) {
  using enum ContentFormat::Kind;
  return kind == kRegex           ? "regex"
         : kind == kChoice        ? "list of choices"
         : kind == kEbnf          ? "grammar"
         : kind == kStructuralTag ? "structural tag"
                                  : "JSON schema";
}

}  // namespace

bool needs_grammar(const ReplyRules& rules, const ReplySyntax& syntax) {
  return has_format(rules) || calls_need_grammar(rules, syntax);
}

struct ConstraintCompiler::State {
  std::shared_ptr<const Vocabulary> vocabulary() {
    return lazy_vocabulary.get([&] { return std::make_shared<Vocabulary>(tokenizer, vocab_size); });
  }

  Grammar compile_content(const ContentFormat& format) {
    try {
      const grammar::GrammarSource source = grammar::content_source(format);
      const auto make = [&] { return std::make_shared<grammar::GrammarCompiler>(vocabulary()->content_texts()); };
      return content_compiler.get(make)->compile(source);
    } catch (const Error& error) {
      fail("Cannot use the {}: {}.", name_of(format.kind), error.what());
    }
  }

  Grammar compile_calls(const ReplyRules& rules, const ReplySyntax& syntax) {
    if (syntax.calls == Markup::kNone)
      fail("A tool call can be forced or `strict` only if the server runs with --tool-call-parser.");
    if (!has_tools(syntax)) fail("`tool_choice` forces a call, but there are no `tools`.");
    const std::string_view marker_text = grammar::call_marker(syntax.calls);
    const std::optional<TokenId> marker = vocabulary()->exactly(marker_text);
    if (!marker)
      fail("Tool calls cannot be constrained, as the model has no token `{}`. Check --tool-call-parser.", marker_text);
    const auto make = [&] { return std::make_shared<grammar::GrammarCompiler>(vocabulary()->call_texts(*marker)); };
    using enum grammar::Enforcement;
    std::string reason;
    for (const grammar::Enforcement lenient : {kBestEffort, kWithoutPatterns, kInOrder, kNone}) {
      try {
        const grammar::GrammarSource source = grammar::calls_source(rules, syntax, lenient);
        return call_compilers.at(static_cast<size_t>(syntax.calls)).get(make)->compile(source);
      } catch (const Error& error) {
        reason = error.what();
      }
      if (rules.tool_choice != ToolChoice::kRequired) break;
    }
    fail("Cannot use the tools: {}.", reason);
  }

  Tokenizer tokenizer;
  int vocab_size;
  Lazy<Vocabulary> lazy_vocabulary;
  Lazy<grammar::GrammarCompiler> content_compiler;
  std::array<Lazy<grammar::GrammarCompiler>, 3> call_compilers;  // by Markup
};

ConstraintCompiler::ConstraintCompiler(Tokenizer tokenizer, int vocab_size)
    : state_(std::make_unique<State>(std::move(tokenizer), vocab_size)) {}

ConstraintCompiler::~ConstraintCompiler() = default;

ConstraintFactory ConstraintCompiler::compile(const ReplyRules& rules, const ReplySyntax& syntax,
                                              const std::vector<TokenId>& stop_tokens) const {
  if (rules.thinking_budget && syntax.reasoning == Markup::kNone) {
    fail("A thinking budget needs a model that reasons. Start the server with --reasoning-parser.");
  }
  grammar::ReplyPlan plan{.syntax = syntax,
                          .stop_tokens = stop_tokens,
                          .thinking_budget = rules.thinking_budget,
                          .content_has_markup = rules.content.kind == ContentFormat::Kind::kStructuralTag,
                          .bans_calls = rules.tool_choice == ToolChoice::kNone && syntax.calls != Markup::kNone,
                          .must_call = rules.tool_choice == ToolChoice::kRequired};
  if (needs_grammar(rules, syntax)) {
    if (stop_tokens.empty()) fail("A grammar needs a token that ends the reply. Give one in `stop_token_ids`.");
    if (calls_need_grammar(rules, syntax)) plan.calls = state_->compile_calls(rules, syntax);
    // A forced call leaves no room for content.
    if (has_format(rules) && !plan.must_call) plan.content = state_->compile_content(rules.content);
  } else if (!plan.bans_calls && !plan.thinking_budget) {
    return {};
  }
  plan.vocabulary = state_->vocabulary();
  return [shared = std::make_shared<const grammar::ReplyPlan>(std::move(plan))] {
    return grammar::make_reply_constraint(shared);
  };
}

}  // namespace dunlin
