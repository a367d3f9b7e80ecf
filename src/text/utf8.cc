#include "text/utf8.h"

#include <utf8proc.h>

#include <cstdint>
#include <cstring>

namespace dunlin {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

enum class Form { kWhole, kUnfinished, kInvalid };

// A character, or the longest start of one, which is what a single U+FFFD replaces.
struct Sequence {
  size_t length;
  Form form;
  char32_t character = kReplacement;
};

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, Form::kWhole, lead};
  if (lead < 0xC2 || lead > 0xF4) return {1, Form::kInvalid};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t character = lead & (0x7F >> length);
  for (size_t i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size()) return {i, Form::kUnfinished};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {i, Form::kInvalid};
    character = character << 6 | (byte & 0x3F);
  }
  return {length, Form::kWhole, character};
}

// Where the sequence that ends `bytes` can start.
size_t last_lead(std::string_view bytes) {
  size_t lead = bytes.size() - 1;
  while (lead > 0 && bytes.size() - lead < 4 && is_continuation(bytes[lead])) --lead;
  return lead;
}

}  // namespace

size_t ascii_prefix(std::string_view bytes) {
  size_t length = 0;
  for (uint64_t word = 0; length + sizeof word <= bytes.size(); length += sizeof word) {
    std::memcpy(&word, bytes.data() + length, sizeof word);
    if (word & 0x8080808080808080) break;
  }
  while (length < bytes.size() && !(bytes[length] & 0x80)) ++length;
  return length;
}

size_t valid_utf8_prefix(std::string_view bytes) {
  size_t length = 0;
  while ((length += ascii_prefix(bytes.substr(length))) < bytes.size()) {
    const Sequence sequence = first_sequence(bytes.substr(length));
    if (sequence.form != Form::kWhole) break;
    length += sequence.length;
  }
  return length;
}

std::string replace_invalid_utf8(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = valid_utf8_prefix(bytes);
    text += bytes.substr(0, valid);
    if (valid == bytes.size()) return text;
    append_char(text, kReplacement);
    bytes.remove_prefix(valid + first_sequence(bytes.substr(valid)).length);
  }
}

size_t unfinished_utf8_suffix(std::string_view bytes) {
  if (bytes.empty()) return 0;
  const Sequence last = first_sequence(bytes.substr(last_lead(bytes)));
  return last.form == Form::kUnfinished ? last.length : 0;
}

char32_t next_char(std::string_view text, size_t& position) {
  const Sequence sequence = first_sequence(text.substr(position));
  position += sequence.length;
  return sequence.character;
}

char32_t previous_char(std::string_view text, size_t& position) {
  position = last_lead(text.substr(0, position));
  return first_sequence(text.substr(position)).character;
}

void append_char(std::string& text, char32_t character) {
  uint8_t bytes[4];
  text.append(bytes, bytes + utf8proc_encode_char(static_cast<int32_t>(character), bytes));
}

bool is_white_space(char32_t character) {
  if (character < 0x80) return character == ' ' || (character >= '\t' && character <= '\r');
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(character));
  return character == 0x85 || category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

}  // namespace dunlin
