#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/grammar/length_limits.h"
#include "text/grammar/pattern.h"

// Writing XGrammar's notation. Functions that return a string return an expression in it.
namespace dunlin::grammar {

constexpr size_t kMaxGrammarBytes = 1 << 20;

// The rules of one grammar. Throws an Error once they are too large.
class Ebnf {
 public:
  // The name of a rule with this body, in which `@` stands for the rule itself. Equal bodies share a rule, and so the
  // work of compiling it.
  std::string rule(const std::string& body);

  // The name of a rule that matches this, but for its `length`, and then the regex `end`. `spell` gives the regex for
  // one of a set of characters. `lookahead` is added to the rule.
  std::string matching(const Pattern& pattern, const std::function<std::string(const CharSet&)>& spell,
                       std::string_view end = "", std::string_view lookahead = "");
  std::string matching(std::string_view regex);

  // What comes first in a string whose length is left to a LengthCounter.
  std::string counted(Count length);
  const std::vector<Count>& counted_lengths() const { return counted_lengths_; }

  // For rules that refer to each other.
  std::string new_name();
  void define(const std::string& name, const std::string& body);

  std::string finish(const std::string& root) const { return text_ + "root ::= " + root + '\n'; }

 private:
  std::string text_;
  std::unordered_map<std::string, std::string> names_;
  std::vector<Count> counted_lengths_;
  int count_ = 0;
  int64_t positions_ = 0;  // in all patterns
};

std::string literal(std::string_view text);

// Throws an Error if there are no choices.
std::string one_of(const std::vector<std::string>& choices);

std::string repeat(const std::string& expression, Count count);

// XGrammar counts the repeats of such a class cheaply, if a literal follows whose first character it lacks.
std::string char_class(const CharSet& chars);

std::string regex_class(const CharSet& chars);

}  // namespace dunlin::grammar
