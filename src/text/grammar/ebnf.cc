#include "text/grammar/ebnf.h"

#include <fmt/ranges.h>

#include "base/error.h"

namespace dunlin::grammar {
namespace {

constexpr int64_t kMaxPositions = 50'000;

// Each is asked for at the start of every string.
constexpr size_t kMaxCountedLengths = 256;

// Few tokens are made of just digits, hexadecimal ones, punctuation and white space.
bool takes_words(const Pattern& pattern) {
  static const CharSet letters = {{'G', 'Z'}, {'g', 'z'}, {0x80, CharSet::kLast}};
  if (pattern.is_run()) return pattern.chars - letters != pattern.chars;
  return std::ranges::any_of(pattern.branches,
                             [](const auto& parts) { return std::ranges::any_of(parts, takes_words); });
}

int64_t count_positions(const Pattern& pattern) {
  int64_t once = pattern.is_run() ? 1 : 0;
  for (const std::vector<Pattern>& parts : pattern.branches) {
    for (const Pattern& part : parts) once += count_positions(part);
  }
  return std::min(once * std::clamp<int64_t>(pattern.repeats.copies(), 1, kMaxUnrolled), kMaxPositions + 1);
}

// XGrammar lets overlong forms into a range that spans two lengths of UTF-8. These gaps keep ranges from doing so.
CharSet well_formed(const CharSet& chars) {
  static const CharSet gaps = {{0x80, 0x80}, {0x7FF, 0x7FF}, {0xD800, 0xDFFF}, {0xFFFF, 0xFFFF}};
  CharSet kept = chars - gaps;
  if (kept.empty()) fail("a pattern needs a character that cannot be written there");
  return kept;
}

std::string quantifier(Count count) {
  if (count == Count{1, 1}) return "";
  if (count == Count{}) return "*";
  return count.bounded() ? fmt::format("{{{},{}}}", count.min, count.max) : fmt::format("{{{},}}", count.min);
}

// XGrammar's automata for `x?` and `x{2,}` can accept too much when x has several endings, so neither is written.
std::string regex_of(const Pattern& pattern, const std::function<std::string(const CharSet&)>& spell) {
  // XGrammar would try each token in turn, at every step.
  if (pattern.repeats.copies() > kMaxUnrolled && takes_words(pattern)) {
    fail(
        "a pattern repeats letters up to {} times. More than {} is too slow, except for one class of characters that "
        "ends the pattern, after a part of limited length",
        pattern.repeats.copies(), kMaxUnrolled);
  }
  std::vector<std::string> branches;
  for (const std::vector<Pattern>& parts : pattern.branches) {
    std::string& branch = branches.emplace_back();
    for (const Pattern& part : parts) branch += regex_of(part, spell);
  }
  const std::string once = pattern.is_run() ? spell(pattern.chars) : fmt::format("({})", fmt::join(branches, "|"));
  const Count count = pattern.repeats;
  std::string regex = count.bounded() || count.min == 0
                          ? once + quantifier(count)
                          : (count.min > 1 ? once + quantifier({count.min - 1, count.min - 1}) : "") + once + '+';
  if (regex.size() > kMaxGrammarBytes) fail("its grammar is longer than {} bytes", kMaxGrammarBytes);
  return regex;
}

}  // namespace

std::string Ebnf::rule(const std::string& body) {
  const auto [known, is_new] = names_.try_emplace(body);
  if (is_new) define(known->second = new_name(), body);
  return known->second;
}

std::string Ebnf::matching(const Pattern& pattern, const std::function<std::string(const CharSet&)>& spell,
                           std::string_view end, std::string_view lookahead) {
  const size_t known = names_.size();
  std::string name = rule(fmt::format("Regex({}){}", literal(regex_of(pattern, spell).append(end)), lookahead));
  if (names_.size() > known) positions_ += count_positions(pattern);
  if (positions_ > kMaxPositions) {
    fail("its patterns have more than {} characters, with their repeats written out", kMaxPositions);
  }
  return name;
}

std::string Ebnf::matching(std::string_view regex) { return matching(Pattern::parse(regex), regex_class); }

std::string Ebnf::counted(Count length) {
  if (std::ranges::find(counted_lengths_, length) == counted_lengths_.end()) counted_lengths_.push_back(length);
  if (counted_lengths_.size() > kMaxCountedLengths) {
    fail("its strings have more than {} different limits of length", kMaxCountedLengths);
  }
  return repeat(literal(length_sign(length)), {0, 1});
}

std::string Ebnf::new_name() { return fmt::format("r{}", count_++); }

void Ebnf::define(const std::string& name, const std::string& body) {
  text_ += name + " ::= ";
  for (const char byte : body) text_ += byte == '@' ? std::string_view(name) : std::string_view(&byte, 1);
  text_ += '\n';
  if (text_.size() > kMaxGrammarBytes) fail("its grammar is longer than {} bytes", kMaxGrammarBytes);
}

std::string literal(std::string_view text) {
  std::string quoted = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') quoted += '\\';
    const bool plain = static_cast<uint8_t>(byte) >= ' ' && byte != '@';
    quoted += plain ? std::string(1, byte) : fmt::format("\\u{:04x}", static_cast<int>(byte));
  }
  return quoted + '"';
}

std::string one_of(const std::vector<std::string>& choices) {
  if (choices.empty()) fail("no value can be written for it");
  return choices.size() == 1 ? choices[0] : fmt::format("({})", fmt::join(choices, " | "));
}

std::string repeat(const std::string& expression, Count count) {
  return count.max == 0 ? literal("") : fmt::format("({}){}", expression, quantifier(count));
}

std::string char_class(const CharSet& chars) {
  const CharSet others = ~well_formed(chars);
  std::string text = "[^";
  for (const auto& [first, last] : others.ranges()) {
    text += fmt::format("\\U{:08x}-\\U{:08x}", uint32_t{first}, uint32_t{last});
  }
  return text + ']';
}

std::string regex_class(const CharSet& chars) {
  const CharSet members = well_formed(chars);
  std::string text = "[";
  for (const auto& [first, last] : members.ranges()) {
    text += fmt::format("\\u{{{:x}}}", uint32_t{first});
    if (last > first) text += fmt::format("-\\u{{{:x}}}", uint32_t{last});
  }
  return text + ']';
}

}  // namespace dunlin::grammar
