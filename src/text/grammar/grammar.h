#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/token.h"
#include "text/grammar/length_counter.h"

namespace xgrammar {
class GrammarMatcher;
}  // namespace xgrammar

// All that is used of XGrammar. Its failures are Errors, and it writes nothing to the log.
namespace dunlin::grammar {

struct GrammarSource {
  enum class Notation : uint8_t { kEbnf, kStructuralTag };

  std::string text;
  LengthLimits lengths;
  Notation notation = Notation::kEbnf;
};

struct CompiledGrammar;
using Grammar = std::shared_ptr<const CompiledGrammar>;

// Compiles for one vocabulary, and remembers recent grammars. Threads do not wait for each other's grammars.
class GrammarCompiler {
 public:
  // The text of each token. One without text is never allowed.
  explicit GrammarCompiler(const std::vector<std::string>& tokens);
  ~GrammarCompiler();

  Grammar compile(const GrammarSource& source) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Follows one text through a grammar.
class Matcher {
 public:
  explicit Matcher(const Grammar& grammar);
  ~Matcher();

  // As TokenConstraint::restrict_next, but no bit may be set.
  void fill(std::span<uint32_t> allowed);

  // False, and nothing changes, if the token may not come.
  bool accept(TokenId token);

  bool is_complete() const;

 private:
  Grammar grammar_;
  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;
  std::optional<LengthCounter> lengths_;
};

struct Bound {
  double value;
  bool excluded = false;
};

// `first` is at most `last`.
std::string integer_range_regex(int64_t first, int64_t last);

// For the numbers of at most six decimals, if there are any.
std::optional<std::string> decimal_range_regex(Bound low, Bound high);

}  // namespace dunlin::grammar
