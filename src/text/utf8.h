#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace dunlin {

// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view bytes);

// Puts U+FFFD for each invalid sequence, as Python's bytes.decode(errors="replace") does.
std::string replace_invalid_utf8(std::string_view bytes);

// The length of the unfinished character at the end, which more bytes could complete. At most 3.
size_t unfinished_utf8_suffix(std::string_view bytes);

}  // namespace dunlin
