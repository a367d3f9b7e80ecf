#pragma once

#include <algorithm>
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

  // What is left once `used` have come.
  Count after(int64_t used) const { return {std::max<int64_t>(min - used, 0), bounded() ? max - used : max}; }
};

// A regular expression: repeats of one of `branches`, or if there are none, of one of `chars`. By default, any text.
struct Pattern {
  CharSet chars = CharSet::all();
  Count repeats;
  std::vector<std::vector<Pattern>> branches;

  // Reads ECMAScript's syntax, to match a whole text. Throws an Error for what no grammar can follow.
  static Pattern parse(std::string_view source);

  // As JSON Schema's `pattern`. One that is anchored at just one end leaves the other free.
  static Pattern parse_search(std::string_view source);

  // Nothing if the `format` is not known.
  static std::optional<Pattern> of_format(std::string_view name);

  // Keeps only the matches of these lengths. False if the pattern is too intricate for that.
  bool limit_length(Count length);

  bool is_run() const { return branches.empty(); }
  bool is_any_text() const { return is_run() && repeats == Count{} && chars == CharSet::all(); }
};

}  // namespace dunlin::grammar
