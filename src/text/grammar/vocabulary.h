#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace dunlin::grammar {

// In the grammar of calls, this character stands for the token that marks them, and for nothing else. So text is kept
// from running into a marker by leaving one character out of a class.
constexpr char kCallSign = '\x01';

// A model's tokens, by their text.
class Vocabulary {
 public:
  // `size` is the model's.
  Vocabulary(Tokenizer tokenizer, int size);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  int size() const { return size_; }

  // In order of their text, so a token that is just `text` comes first.
  std::span<const TokenId> starting_with(std::string_view text) const;

  std::optional<TokenId> exactly(std::string_view text) const;

  // The token with which a model would start to write `text`.
  TokenId first_token_of(std::string_view text) const;

  // What grammars of content take each token for. Special tokens are nothing, as they would vanish from the reply.
  std::vector<std::string> content_texts() const;

  // The same for calls, which keep the special tokens that are tags, such as <filename>.
  std::vector<std::string> call_texts(TokenId marker) const;

 private:
  Tokenizer tokenizer_;
  int size_;
  std::vector<TokenId> sorted_;
};

}  // namespace dunlin::grammar
