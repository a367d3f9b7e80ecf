#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "text/grammar/char_set.h"

namespace dunlin::grammar {

// How many of something there may be.
struct Count {
  static constexpr int64_t kUnbounded = std::numeric_limits<int32_t>::max();

  int64_t min = 0;
  int64_t max = kUnbounded;

  bool bounded() const { return max != kUnbounded; }
  bool possible() const { return min <= max; }
  Count operator&(Count other) const { return {std::max(min, other.min), std::min(max, other.max)}; }
  bool operator==(const Count&) const = default;

  // How many copies a repeat takes, when it is written out.
  int64_t copies() const { return bounded() ? max : min; }

  // What is left once `used` have come.
  Count after(int64_t used) const { return {std::max<int64_t>(min - used, 0), bounded() ? max - used : max}; }
};

// XGrammar writes out repeats, up to this many.
constexpr int64_t kMaxUnrolled = 128;

// One of these finishes any start of an email address, a host name or a URI. The shortest come first.
constexpr std::array<std::string_view, 7> kFormatEndings = {"0", ":", "00", ".0", "0.0", "@0.0", "0@0.0"};

// A regular expression: repeats of one of `branches`, or if there are none, of one of `chars`. By default, any text.
struct Pattern {
  CharSet chars = CharSet::all();
  Count repeats;
  std::vector<std::vector<Pattern>> branches;
  Count length;  // of the whole text, for a LengthCounter to keep

  // Reads ECMAScript's syntax, to match a whole text. Throws an Error for what no grammar can follow.
  static Pattern parse(std::string_view source);

  // As JSON Schema's `pattern`, which leaves an end free unless it is anchored. The first has the most matches, and the
  // others give up free ends.
  static std::vector<Pattern> parse_search(std::string_view source);

  // Nothing if the `format` is not known.
  static std::optional<Pattern> of_format(std::string_view name);

  // Keeps only the matches of these lengths. False if the pattern is too intricate for that.
  bool limit_length(Count limit);

  // The same for a format that has kFormatEndings. Its limit is lowered, to leave room for them.
  bool limit_format_length(Count limit);

  // With the count of a run at the end moved into `length`, if it has more than `most_copies`.
  Pattern with_last_run_counted(int64_t most_copies = 16) const;

  bool is_run() const { return branches.empty(); }
  bool is_any_text() const { return is_run() && repeats == Count{} && length == Count{} && chars == CharSet::all(); }
};

}  // namespace dunlin::grammar
