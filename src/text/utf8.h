#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace dunlin {

// The length of the longest prefix that is ASCII.
size_t ascii_prefix(std::string_view bytes);

// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view bytes);

// Puts U+FFFD for each invalid sequence, as Python's bytes.decode(errors="replace") does.
std::string replace_invalid_utf8(std::string_view bytes);

// The length of the unfinished character at the end, which more bytes could complete. At most 3.
size_t unfinished_utf8_suffix(std::string_view bytes);

// The rest take valid UTF-8. Given other bytes they stay in bounds, and see U+FFFD.

// The character that starts at `position`, which moves past it.
char32_t next_char(std::string_view text, size_t& position);

// The character that ends at `position`, which moves to its start.
char32_t previous_char(std::string_view text, size_t& position);

void append_char(std::string& text, char32_t character);

// Unicode's White_Space property.
bool is_white_space(char32_t character);

template <class Predicate>
std::string_view strip_left(std::string_view text, Predicate strips) {
  size_t start = 0;
  for (size_t next = 0; next < text.size() && strips(next_char(text, next));) start = next;
  return text.substr(start);
}

template <class Predicate>
std::string_view strip_right(std::string_view text, Predicate strips) {
  size_t end = text.size();
  for (size_t previous = end; previous > 0 && strips(previous_char(text, previous));) end = previous;
  return text.substr(0, end);
}

}  // namespace dunlin
