#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

namespace dunlin::grammar {

// A set of Unicode code points.
class CharSet {
 public:
  using Range = std::pair<char32_t, char32_t>;  // both ends included
  static constexpr char32_t kLast = 0x10FFFF;

  CharSet() = default;
  CharSet(std::initializer_list<Range> ranges) : CharSet(std::vector(ranges)) {}

  explicit CharSet(std::vector<Range> ranges) {
    std::ranges::sort(ranges);
    for (const Range& range : ranges) {
      if (ranges_.empty() || range.first > ranges_.back().second + 1) ranges_.push_back(range);
      ranges_.back().second = std::max(ranges_.back().second, range.second);
    }
  }

  static CharSet all() { return ~CharSet(); }

  static CharSet of(std::u32string_view members) {
    std::vector<Range> ranges;
    for (const char32_t member : members) ranges.emplace_back(member, member);
    return CharSet(std::move(ranges));
  }

  CharSet operator~() const {
    CharSet rest;
    char32_t next = 0;
    for (const auto& [first, last] : ranges_) {
      if (first > next) rest.ranges_.emplace_back(next, first - 1);
      next = last + 1;
    }
    if (next <= kLast) rest.ranges_.emplace_back(next, kLast);
    return rest;
  }

  CharSet operator|(const CharSet& other) const {
    std::vector<Range> both = ranges_;
    both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
    return CharSet(std::move(both));
  }

  CharSet operator-(const CharSet& other) const { return ~(~*this | other); }
  bool operator==(const CharSet&) const = default;

  bool contains(char32_t member) const {
    return std::ranges::any_of(ranges_, [&](Range range) { return range.first <= member && member <= range.second; });
  }

  bool empty() const { return ranges_.empty(); }
  const std::vector<Range>& ranges() const { return ranges_; }

 private:
  std::vector<Range> ranges_;  // sorted, with gaps between them
};

}  // namespace dunlin::grammar
