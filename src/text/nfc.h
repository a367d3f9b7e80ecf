#pragma once

#include <string>
#include <string_view>

namespace dunlin {

// Normalisation form C of valid UTF-8, by the tables of Unicode 9, which the `tokenizers` library still uses. Returns
// `text` itself if that is plainly normal, and otherwise a view of `buffer`.
std::string_view to_nfc(std::string_view text, std::string& buffer);

}  // namespace dunlin
