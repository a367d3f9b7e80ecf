#include "text/jinja/python_strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "text/jinja/value.h"
#include "text/utf8.h"

namespace dunlin::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

void add_piece(std::vector<std::string_view>& pieces, std::string_view piece) {
  if (pieces.size() == kMaxItems) fail("a string splits into more than {} pieces", kMaxItems);
  pieces.push_back(piece);
}

std::vector<std::string_view> split_words(std::string_view text, int64_t limit) {
  std::vector<std::string_view> words;
  while (!(text = strip(text, Sides::kLeft)).empty()) {
    const size_t rest = limit-- == 0 ? 0 : strip_left(text, [](char32_t c) { return !is_space(c); }).size();
    add_piece(words, text.substr(0, text.size() - rest));
    text.remove_prefix(text.size() - rest);
  }
  return words;
}

bool ends_line(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

}  // namespace

bool is_space(char32_t character) { return is_white_space(character) || (character >= 0x1C && character <= 0x1F); }

std::string_view strip(std::string_view text, Sides sides, std::optional<std::string_view> characters) {
  std::u32string listed;
  for (size_t position = 0; characters && position < characters->size();) listed += next_char(*characters, position);
  std::ranges::sort(listed);
  const auto strips = [&](char32_t character) {
    return characters ? std::ranges::binary_search(listed, character) : is_space(character);
  };
  if (sides != Sides::kRight) text = strip_left(text, strips);
  return sides == Sides::kLeft ? text : strip_right(text, strips);
}

size_t find_text(std::string_view text, std::string_view needle, size_t from) {
  if (needle.empty()) return from;
  if (from >= text.size()) return kNotFound;
  const void* found = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  return found ? static_cast<const char*>(found) - text.data() : kNotFound;
}

size_t count_chars(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator, int64_t limit) {
  if (!separator) return split_words(text, limit);
  if (separator->empty()) fail("cannot split at an empty separator");
  std::vector<std::string_view> pieces;
  for (size_t cut = 0; limit-- != 0 && (cut = find_text(text, *separator)) != kNotFound;) {
    add_piece(pieces, text.substr(0, cut));
    text.remove_prefix(cut + separator->size());
  }
  add_piece(pieces, text);
  return pieces;
}

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::string_view rest = strip_left(text, [](char32_t c) { return !ends_line(c); });
    add_piece(lines, text.substr(0, text.size() - rest.size()));
    size_t next = rest.starts_with("\r\n") ? 1 : 0;
    if (!rest.empty()) next_char(rest, next);
    text = rest.substr(next);
  }
  return lines;
}

std::string replace(std::string_view text, std::string_view old_text, std::string_view new_text, int64_t limit) {
  std::string out;
  for (size_t cut = 0; limit-- != 0 && (cut = find_text(text, old_text)) != kNotFound;) {
    append_text(out, text.substr(0, cut));
    append_text(out, new_text);
    text.remove_prefix(cut + old_text.size());
    if (!old_text.empty()) continue;
    // The empty string is found between all characters.
    if (text.empty()) break;
    size_t next = 0;
    next_char(text, next);
    out += text.substr(0, next);
    text.remove_prefix(next);
  }
  append_text(out, text);
  return out;
}

std::string change_case(std::string_view text, Case target) {
  std::string out;
  bool starts_word = target != Case::kLower;
  for (size_t position = 0; position < text.size();) {
    const auto character = static_cast<int32_t>(next_char(text, position));
    if (starts_word && character == U'ß') {
      out += target == Case::kUpper ? "SS" : "Ss";
    } else if (target == Case::kUpper) {
      append_char(out, utf8proc_toupper(character));
    } else {
      append_char(out, starts_word ? utf8proc_totitle(character) : utf8proc_tolower(character));
    }
    if (target == Case::kCapitalized) starts_word = false;
    if (target == Case::kTitle) starts_word = !utf8proc_islower(character) && !utf8proc_isupper(character);
  }
  return out;
}

std::string escape_html(std::string_view text) {
  static constexpr std::string_view kEntities[][2] = {
      {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
  std::string out(text);
  for (const auto& [character, entity] : kEntities) out = replace(out, character, entity, -1);
  return out;
}

}  // namespace dunlin::jinja
