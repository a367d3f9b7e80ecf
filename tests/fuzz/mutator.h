#pragma once

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace dunlin::fuzz {

// Changes text at random, mostly by whole words and bracketed parts, so that much of it still parses.
class Mutator {
 public:
  Mutator(uint64_t seed, const std::vector<std::string>& words) : random_(seed), words_(words) {}

  std::string mutant(const std::vector<std::string>& corpus) {
    std::string text = any(corpus);
    do {
      change(text, any(corpus));
      text.resize(std::min(text.size(), kMaxBytes));
    } while (below(2));
    return text;
  }

 private:
  static constexpr size_t kMaxBytes = 1 << 16;

  struct Part {
    size_t start;
    size_t length;
  };

  size_t below(size_t bound) { return random_() % bound; }
  const std::string& any(const std::vector<std::string>& texts) { return texts[below(texts.size())]; }

  // A word, a string, a pair of brackets with their content, or a few bytes.
  Part any_part(std::string_view text) {
    if (text.empty()) return {0, 0};
    const auto in_word = [&](size_t at) { return std::isalnum(static_cast<uint8_t>(text[at])) || text[at] == '_'; };
    size_t start = below(text.size()), end = start + 1;
    if (below(8) == 0) {
      end += below(40);
    } else if (in_word(start)) {
      while (start > 0 && in_word(start - 1)) --start;
      while (end < text.size() && in_word(end)) ++end;
    } else if (text[start] == '"' || text[start] == '\'') {
      end = std::min(text.find(text[start], end), text.size()) + 1;
    } else {
      const auto step = [](char c) { return (c == '(' || c == '[' || c == '{') - (c == ')' || c == ']' || c == '}'); };
      for (int depth = step(text[start]); depth > 0 && end < text.size();) depth += step(text[end++]);
    }
    return {start, std::min(end, text.size()) - start};
  }

  // Never empty.
  std::string_view any_piece(std::string_view other) {
    const auto [start, length] = any_part(other);
    return length == 0 || below(2) ? std::string_view(any(words_)) : other.substr(start, length);
  }

  static char sort_of(char first) {
    const auto byte = static_cast<uint8_t>(first);
    return std::isdigit(byte) ? '0' : std::isalpha(byte) ? 'a' : first;
  }

  void change(std::string& text, std::string_view other) {
    const auto [start, length] = any_part(text);
    const size_t kind = below(32);
    if (kind < 18) {
      // A number for a number, a name for a name, and so on.
      std::string_view piece = any_piece(other);
      for (int tries = 30; tries > 0 && sort_of(piece[0]) != sort_of(text[start]); --tries) piece = any_piece(other);
      text.replace(start, length, piece);
    } else if (kind < 25) {
      text.insert(start + length * below(2), any_piece(other));
    } else if (kind < 28) {
      text.erase(start, length);
    } else if (kind < 30) {
      text.replace(start, 1, 1, static_cast<char>(random_()));
    } else if (kind == 30) {
      text.replace(start, std::string::npos, other.substr(any_part(other).start));
    } else {
      const std::string part = text.substr(start, 1 + below(length + 8));
      std::string run;
      for (size_t count = size_t{1} << below(12); count > 0 && run.size() < kMaxBytes; --count) run += part;
      text.insert(start, run);
    }
  }

  std::mt19937_64 random_;
  const std::vector<std::string>& words_;
};

}  // namespace dunlin::fuzz
