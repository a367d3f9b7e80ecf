#include "text/grammar/vocabulary.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/grammar/length_limits.h"

namespace dunlin::grammar {
namespace {

bool has_no_sign(std::string_view text) {
  return std::ranges::none_of(text, [](char byte) { return byte == kCallSign || byte == kLengthSign; });
}

}  // namespace

Vocabulary::Vocabulary(Tokenizer tokenizer, int size) : tokenizer_(std::move(tokenizer)), size_(size) {
  std::vector<std::pair<std::string_view, TokenId>> tokens;
  for (TokenId token = 0; token < size; ++token) {
    if (const std::string_view text = tokenizer_.token_bytes(token); !text.empty()) tokens.emplace_back(text, token);
  }
  std::ranges::sort(tokens);
  for (const auto& [text, token] : tokens) sorted_.push_back(token);
}

std::span<const TokenId> Vocabulary::starting_with(std::string_view text) const {
  const auto start = [&](TokenId token) { return tokenizer_.token_bytes(token).substr(0, text.size()); };
  return std::ranges::equal_range(sorted_, text, {}, start);
}

std::optional<TokenId> Vocabulary::exactly(std::string_view text) const {
  const std::span<const TokenId> tokens = starting_with(text);
  if (tokens.empty() || tokenizer_.token_bytes(tokens[0]) != text) return std::nullopt;
  return tokens[0];
}

TokenId Vocabulary::first_token_of(std::string_view text) const {
  for (size_t length = text.size(); length > 0; --length) {
    if (const std::optional<TokenId> token = exactly(text.substr(0, length))) return *token;
  }
  fail("The model has no tokens for `{}`.", text);
}

std::vector<std::string> Vocabulary::content_texts() const {
  std::vector<std::string> texts(size_);
  for (const TokenId token : sorted_) {
    const std::string_view text = tokenizer_.token_bytes(token);
    if (!tokenizer_.is_special(token) && text.find(kLengthSign) == std::string_view::npos) texts[token] = text;
  }
  return texts;
}

std::vector<std::string> Vocabulary::call_texts(TokenId marker) const {
  std::vector<std::string> texts(size_);
  for (const TokenId token : sorted_) {
    const std::string_view text = tokenizer_.token_bytes(token);
    if ((tokenizer_.is_tag(token) || !tokenizer_.is_special(token)) && has_no_sign(text)) texts[token] = text;
  }
  texts[marker] = kCallSign;
  return texts;
}

}  // namespace dunlin::grammar
