#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Python's string operations, on UTF-8.
namespace dunlin::jinja {

bool is_space(char32_t character);

enum class Sides { kLeft, kRight, kBoth };

// Without `characters`, strips white space.
std::string_view strip(std::string_view text, Sides sides = Sides::kBoth,
                       std::optional<std::string_view> characters = std::nullopt);

// As string_view::find, but linear for any needle.
size_t find_text(std::string_view text, std::string_view needle, size_t from = 0);

size_t count_chars(std::string_view text);

// At most `limit` cuts, if that is not negative. Without a separator, cuts at runs of white space.
std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator, int64_t limit);

std::vector<std::string_view> split_lines(std::string_view text);

std::string replace(std::string_view text, std::string_view old_text, std::string_view new_text, int64_t limit);

enum class Case { kLower, kUpper, kCapitalized, kTitle };

// Maps each character to one character, so it differs from Python on ligatures and on the final sigma.
std::string change_case(std::string_view text, Case target);

std::string escape_html(std::string_view text);

}  // namespace dunlin::jinja
