#include "text/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <bitset>
#include <span>
#include <vector>

#include "text/utf8.h"

namespace dunlin {
namespace {

struct Range {
  char32_t first, last;
};

// Characters of Unicode 10 to 17 that reorder or compose. Unicode 9 has them unassigned, and so inert.
// clang-format off
constexpr Range kNewer[] = {
    {0x7FD, 0x7FD}, {0x897, 0x89F}, {0x8CA, 0x8D3}, {0x9FE, 0x9FE}, {0xC3C, 0xC3C}, {0xD3B, 0xD3C}, {0xEBA, 0xEBA},
    {0x1715, 0x1715}, {0x1ABF, 0x1AFF}, {0x1DF6, 0x1DFA}, {0xA82C, 0xA82C}, {0x105C0, 0x105FF}, {0x10D00, 0x10FFF},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11AFF},
    {0x11D00, 0x11FFF}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E7FF}};
// clang-format on

// No character from here on takes part in normalisation.
constexpr char32_t kActiveEnd = 0x30000;

bool is_newer(char32_t character) {
  const Range* range = std::ranges::lower_bound(kNewer, character, {}, &Range::last);
  return range != std::end(kNewer) && range->first <= character;
}

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

void append_decomposed(std::vector<int32_t>& characters, char32_t character) {
  int32_t parts[4];  // the longest canonical decomposition
  const auto count =
      utf8proc_decompose_char(static_cast<int32_t>(character), parts, std::size(parts), UTF8PROC_DECOMPOSE, nullptr);
  characters.insert(characters.end(), parts, parts + count);
}

// utf8proc's own reordering is quadratic in a run of marks.
void reorder_marks(std::span<int32_t> characters) {
  for (auto run = characters.begin(); run != characters.end();) {
    run = std::find_if(run, characters.end(), combining_class);
    const auto end = std::find_if_not(run, characters.end(), combining_class);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
}

void compose(std::vector<int32_t>& characters) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), options));
}

// The characters that can change, move, or join the one before them. Text without any is normal.
std::bitset<kActiveEnd> find_unstable() {
  std::bitset<kActiveEnd> unstable;
  std::vector<int32_t> parts;
  for (char32_t character = 0x80; character < kActiveEnd; ++character) {
    if (is_newer(character)) continue;
    parts.clear();
    append_decomposed(parts, character);
    const std::vector<int32_t> joiners(parts.begin() + 1, parts.end());
    compose(parts);
    if (parts[0] != static_cast<int32_t>(character) || combining_class(parts[0])) unstable.set(character);
    for (const int32_t joiner : joiners) unstable.set(joiner);
  }
  return unstable;
}

bool is_unstable(char32_t character) {
  static const std::bitset<kActiveEnd> unstable = find_unstable();
  return character < kActiveEnd && unstable[character];
}

}  // namespace

std::string_view to_nfc(std::string_view text, std::string& buffer) {
  buffer.clear();
  std::vector<int32_t> characters;
  size_t copied = 0;
  for (size_t position = 0; (position += ascii_prefix(text.substr(position))) < text.size();) {
    size_t start = position;
    if (!is_unstable(next_char(text, position))) continue;

    // Normalise the run of unstable characters, with the one that they may join.
    if (size_t base = start; start > 0 && !is_newer(previous_char(text, base))) start = base;
    for (size_t next = position; next < text.size() && is_unstable(next_char(text, next));) position = next;
    characters.clear();
    for (size_t next = start; next < position;) append_decomposed(characters, next_char(text, next));
    reorder_marks(characters);
    compose(characters);

    buffer += text.substr(copied, start - copied);
    for (const int32_t character : characters) append_char(buffer, character);
    copied = position;
  }
  if (copied == 0) return text;
  return buffer += text.substr(copied);
}

}  // namespace dunlin
