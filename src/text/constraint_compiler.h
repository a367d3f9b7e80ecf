#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/token_constraint.h"
#include "text/reply_rules.h"
#include "text/reply_syntax.h"
#include "text/tokenizer.h"

namespace dunlin {

// Makes the constraint of one reply, quickly.
using ConstraintFactory = std::function<std::unique_ptr<TokenConstraint>()>;

// Whether ConstraintCompiler::compile may take long.
bool needs_grammar(const ReplyRules& rules, const ReplySyntax& syntax);

// Turns rules into constraints on tokens, and remembers recent ones. Safe from any thread, and one thread's work does
// not hold up another's.
class ConstraintCompiler {
 public:
  // `vocab_size` is the model's, which may differ from the tokenizer's. This does no slow work.
  ConstraintCompiler(Tokenizer tokenizer, int vocab_size);
  ~ConstraintCompiler();

  // Empty if the rules leave every token free. A finished reply ends with one of `stop_tokens`. Throws an Error that
  // names whatever is invalid, too large, or cannot be enforced.
  ConstraintFactory compile(const ReplyRules& rules, const ReplySyntax& syntax,
                            const std::vector<TokenId>& stop_tokens) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dunlin
