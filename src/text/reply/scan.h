#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

// Searches in text that may go on.
namespace dunlin::reply {

constexpr std::string_view kBlanks = " \t\r\n";

constexpr bool is_blank(char byte) { return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n'; }

constexpr std::string_view skip_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

constexpr bool is_blank(std::string_view text) { return skip_blanks(text).empty(); }

constexpr std::string_view trim(std::string_view text) {
  return skip_blanks(text.substr(0, text.find_last_not_of(kBlanks) + 1));
}

// Whether more text could make `text` start with `marker`.
constexpr bool may_become(std::string_view text, std::string_view marker) {
  return text.size() < marker.size() && marker.starts_with(text);
}

struct Found {
  size_t plain;             // the length of the text that is certainly no marker
  std::string_view marker;  // what follows that, or empty if it takes more text to tell
};

// The first of `markers`, none of which is empty or starts another. If `last`, no more text will come.
constexpr Found find_marker(std::string_view text, std::span<const std::string_view> markers, bool last) {
  for (size_t at = 0; at < text.size(); ++at) {
    bool undecided = false;
    for (const std::string_view marker : markers) {
      if (text[at] != marker[0]) continue;
      if (text.substr(at).starts_with(marker)) return {at, marker};
      undecided |= !last && may_become(text.substr(at), marker);
    }
    if (undecided) return {at, {}};
  }
  return {text.size(), {}};
}

}  // namespace dunlin::reply
