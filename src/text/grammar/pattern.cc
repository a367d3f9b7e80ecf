#include "text/grammar/pattern.h"

#include <charconv>
#include <map>
#include <string>

#include "base/error.h"
#include "text/utf8.h"

namespace dunlin::grammar {
namespace {

constexpr size_t kMaxPatternBytes = 16 << 10;
constexpr int kMaxGroupDepth = 32;

// A search tracks a match from every place where one may have begun.
constexpr int64_t kLongestSearch = 16;

const CharSet kDigits = {{'0', '9'}};
const CharSet kWordChars = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
const CharSet kLineEnds = CharSet::of(U"\n\r\u2028\u2029");
const CharSet kSpaces =
    kLineEnds | CharSet::of(U" \t\v\f\u00a0\u1680\u202f\u205f\u3000\ufeff") | CharSet{{0x2000, 0x200A}};

CharSet only(char32_t character) { return {{character, character}}; }

bool is_sequence(const Pattern& pattern) { return pattern.branches.size() == 1 && pattern.repeats == Count{1, 1}; }

class Parser {
 public:
  explicit Parser(std::string_view source) : rest_(source) {
    if (source.size() > kMaxPatternBytes) fail("it is longer than {} bytes", kMaxPatternBytes);
  }

  Pattern read() {
    Pattern whole = read_branches(0);
    if (!rest_.empty()) fail("a `)` has no `(`");
    return whole;
  }

  bool anchors_start() const { return anchors_start_; }
  bool anchors_end() const { return anchors_end_; }

 private:
  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_char() {
    if (rest_.empty()) fail("it ends too soon");
    size_t length = 0;
    const char32_t character = next_char(rest_, length);
    rest_.remove_prefix(length);
    return character;
  }

  // Of exactly `digits` digits, if that is given.
  std::optional<int32_t> take_number(int base, size_t digits = std::string_view::npos) {
    const std::string_view text = rest_.substr(0, digits);
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    const size_t length = end - text.data();
    if (length == 0 || (digits != std::string_view::npos && length != digits)) return std::nullopt;
    if (error != std::errc() || value > CharSet::kLast) fail("the number {} is too large", text.substr(0, length));
    rest_.remove_prefix(length);
    return value;
  }

  Pattern read_branches(int depth) {
    if (depth > kMaxGroupDepth) fail("its groups nest more than {} deep", kMaxGroupDepth);
    Pattern group{.repeats = {1, 1}};
    const bool started = started_;
    bool ended = false;
    do {
      started_ = started;
      ended_ = false;
      group.branches.push_back(read_branch(depth));
      ended = ended || ended_;
    } while (take("|"));
    ended_ = ended;
    return group;
  }

  std::vector<Pattern> read_branch(int depth) {
    std::vector<Pattern> parts;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      if (take("$")) {
        ended_ = anchors_end_ = true;
      } else if (ended_ || (started_ && rest_[0] == '^')) {
        fail("an anchor is supported only at either end");
      } else if (take("^")) {
        anchors_start_ = true;
      } else {
        if (read_repeats()) fail("a quantifier has nothing to repeat");
        Pattern part = take("(") ? read_group(depth + 1) : Pattern{read_chars()};
        part.repeats = read_repeats().value_or(Count{1, 1});
        if (is_sequence(part)) {
          std::ranges::move(part.branches[0], std::back_inserter(parts));
        } else {
          parts.push_back(std::move(part));
        }
        started_ = true;
      }
    }
    return parts;
  }

  Pattern read_group(int depth) {
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) fail("lookahead and lookbehind are not supported");
    if (take("?<") || take("?P<")) {
      while (take_char() != '>') {
      }
    } else if (!take("?:") && take("?")) {
      fail("flags are not supported");
    }
    Pattern group = read_branches(depth);
    if (!take(")")) fail("a `(` is not closed");
    return group;
  }

  std::optional<Count> read_repeats() {
    Count count;
    const std::string_view before = rest_;
    if (take("+")) {
      count.min = 1;
    } else if (take("?")) {
      count.max = 1;
    } else if (take("{")) {
      const std::optional<int32_t> min = take_number(10);
      count.min = min.value_or(0);
      count.max = take(",") ? take_number(10).value_or(Count::kUnbounded) : count.min;
      if (!min || !take("}")) {  // a plain brace
        rest_ = before;
        return std::nullopt;
      }
      if (!count.possible()) fail("a quantifier's bounds are out of order");
    } else if (!take("*")) {
      return std::nullopt;
    }
    take("?");  // laziness changes no match of a whole text
    return count;
  }

  CharSet read_chars() {
    if (take(".")) return ~kLineEnds;
    if (!take("[")) return read_member();
    const bool negated = take("^");
    std::vector<CharSet::Range> ranges;
    while (!take("]")) {
      const CharSet first = read_member();
      ranges.insert(ranges.end(), first.ranges().begin(), first.ranges().end());
      const auto [low, high] = ranges.back();
      if (first != only(low) || rest_.starts_with("-]") || !take("-")) continue;
      const CharSet last = read_member();
      ranges.back().second = last.ranges().front().first;
      if (last != only(ranges.back().second) || ranges.back().second < high) fail("a range of characters is invalid");
    }
    return negated ? ~CharSet(ranges) : CharSet(ranges);
  }

  CharSet read_member() {
    if (!take("\\")) return only(take_char());
    const char32_t letter = take_char();
    if (const size_t at = std::u32string_view(U"dwsDWS").find(letter); at != std::string_view::npos) {
      const CharSet& set = at % 3 == 0 ? kDigits : at % 3 == 1 ? kWordChars : kSpaces;
      return at < 3 ? set : ~set;
    }
    if (const size_t at = std::u32string_view(U"tnvfr").find(letter); at != std::string_view::npos)
      return only('\t' + at);
    if (letter == '0') return only(0);
    if (letter == 'x' || letter == 'u') {
      const bool braced = take("{");
      const std::optional<int32_t> code = braced ? take_number(16) : take_number(16, letter == 'x' ? 2 : 4);
      if (!code || (braced && !take("}"))) fail("a hexadecimal escape is invalid");
      return only(*code);
    }
    if (letter != '_' && kWordChars.contains(letter)) fail("`\\{}` is not supported", static_cast<char>(letter));
    return only(letter);
  }

  std::string_view rest_;
  bool started_ = false;  // a character may have come
  bool ended_ = false;    // a `$` may have come
  bool anchors_start_ = false;
  bool anchors_end_ = false;
};

Pattern unwrapped(Pattern whole) {
  if (whole.branches.size() != 1 || whole.branches[0].size() != 1) return whole;
  return std::move(whole.branches[0][0]);
}

Count length_of(const Pattern& pattern) {
  const auto capped = [](int64_t length) { return std::min(length, Count::kUnbounded); };
  Count once = pattern.is_run() ? Count{1, 1} : Count{Count::kUnbounded, 0};
  for (const std::vector<Pattern>& branch : pattern.branches) {
    Count sum{0, 0};
    for (const Pattern& part : branch) {
      const Count length = length_of(part);
      sum = {capped(sum.min + length.min), capped(sum.max + length.max)};
    }
    once = {std::min(once.min, sum.min), std::max(once.max, sum.max)};
  }
  return {capped(once.min * pattern.repeats.min), capped(once.max * pattern.repeats.max)};
}

// Matches of `whole`, with any text before or after them.
Pattern with_free_ends(const Pattern& whole, bool before, bool after) {
  std::vector<Pattern> parts = is_sequence(whole) ? whole.branches[0] : std::vector{whole};
  // Free text stands for the optional repeats next to it.
  const auto free_last = [&] {
    while (!parts.empty() && parts.back().repeats.min == 0) parts.pop_back();
    if (!parts.empty()) parts.back().repeats.max = parts.back().repeats.min;
  };
  if (after) free_last();
  if (before) {
    std::ranges::reverse(parts);
    free_last();
    if (!parts.empty() || !after) parts.emplace_back();
    std::ranges::reverse(parts);
  }
  if (after) parts.emplace_back();
  return unwrapped({.repeats = {1, 1}, .branches = {std::move(parts)}});
}

struct LastRun {
  Count* repeats;
  Count length_before;
};

std::optional<LastRun> last_run_of(Pattern& pattern) {
  if (pattern.is_run()) return LastRun{&pattern.repeats, {0, 0}};
  if (!is_sequence(pattern) || pattern.branches[0].empty() || !pattern.branches[0].back().is_run()) return std::nullopt;
  Pattern before = pattern;
  before.branches[0].pop_back();
  return LastRun{&pattern.branches[0].back().repeats, length_of(before)};
}

// If just one run varies in length.
bool limit_varying_run(Pattern& pattern, Count limit) {
  if (!is_sequence(pattern)) return false;
  Pattern* variable = nullptr;
  for (Pattern& part : pattern.branches[0]) {
    if (const Count lengths = length_of(part); lengths.min == lengths.max) continue;
    if (variable || !part.is_run()) return false;
    variable = &part;
  }
  if (!variable) return false;
  const Count repeats_left = variable->repeats & limit.after(length_of(pattern).min - variable->repeats.min);
  if (repeats_left.possible()) variable->repeats = repeats_left;
  return repeats_left.possible();
}

// Each is the common part of its standard.
std::map<std::string_view, std::string> format_sources() {
  const std::string leap_year = R"((\d\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00))";
  const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string date = R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)" + day + "|" + leap_year + "-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string label = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*";
  const std::string host = label + R"((\.)" + label + ")*";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string group = "[0-9a-f]{1,4}";
  const std::string uri_text = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})*)";
  return {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", R"(P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + clock + ")?|" + clock + ")"},
      {"email", R"([\w%+-]+(\.[\w%+-]+)*@)" + label + R"(\.)" + host},
      {"hostname", host},
      {"ipv4", octet + R"((\.)" + octet + "){3}"},
      {"ipv6", fmt::format("{0}(:{0}){{7}}|({0}(:{0}){{0,3}})?::({0}(:{0}){{0,2}})?", group)},
      {"uri", "[a-z][a-z0-9+.-]*:" + uri_text + "(#" + uri_text + ")?"},
      {"uuid", "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"},
  };
}

}  // namespace

Pattern Pattern::parse(std::string_view source) { return unwrapped(Parser(source).read()); }

std::vector<Pattern> Pattern::parse_search(std::string_view source) {
  Parser parser(source);
  const Pattern whole = parser.read();
  const bool before = !parser.anchors_start(), after = !parser.anchors_end();
  std::vector<Pattern> readings;
  if (before && (!after || length_of(whole).min <= kLongestSearch)) {
    readings.push_back(with_free_ends(whole, true, after));
  }
  if (after) readings.push_back(with_free_ends(whole, false, true));
  readings.push_back(unwrapped(whole));
  return readings;
}

std::optional<Pattern> Pattern::of_format(std::string_view name) {
  static const auto sources = format_sources();
  const auto found = sources.find(name);
  return found == sources.end() ? std::nullopt : std::optional(parse(found->second));
}

bool Pattern::limit_length(Count limit) {
  const Count own = length_of(*this);
  if ((own & limit) == own) return true;
  if (is_run()) {
    repeats = repeats & limit;
    return true;
  }
  if (limit_varying_run(*this, limit)) return true;
  // Counting is enough if the text always reaches its last run in time, and may then end anywhere.
  const std::optional<LastRun> run = last_run_of(*this);
  if (!run || run->repeats->bounded() || !limit.possible()) return false;
  if (limit.bounded() && run->length_before.max + run->repeats->min > limit.max) return false;
  if (own.min == 0 && limit.min > 0) {
    if (run->length_before.max >= limit.max && limit.bounded()) return false;
    run->repeats->min = 1;  // a LengthCounter leaves empty strings to the grammar
  }
  length = limit;
  return true;
}

bool Pattern::limit_format_length(Count limit) {
  const Count lowered{limit.min, limit.after(std::ssize(kFormatEndings.back())).max};
  if (lowered.max < std::max<int64_t>(lowered.min, 1)) return false;
  length = lowered;
  return true;
}

Pattern Pattern::with_last_run_counted(int64_t most_copies) const {
  Pattern whole = *this;
  if (const std::optional<LastRun> last = last_run_of(whole)) {
    const Count run = *last->repeats, before = last->length_before;
    // After a part of varying length, the limit on the whole is stricter than the pattern.
    const bool exact = before.min == before.max;
    const bool reachable = !run.bounded() || before.max + run.min <= before.min + run.max;
    if (reachable && run.copies() > (exact ? most_copies : kMaxUnrolled)) {
      *last->repeats = {.min = exact ? std::min<int64_t>(run.min, 1) : run.min};
      whole.length = length & Count{before.min + run.min, std::min(before.min + run.max, Count::kUnbounded)};
    }
  }
  if (whole.length.min <= length_of(whole).min) whole.length.min = 0;
  return whole;
}

}  // namespace dunlin::grammar
