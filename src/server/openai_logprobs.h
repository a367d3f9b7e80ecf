#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "backend/sampling.h"
#include "text/tokenizer.h"

namespace dunlin {

// Writes log-probabilities as JSON, in the three forms that the API has. `top` is how many alternatives to show.
class LogprobWriter {
 public:
  // Without a tokenizer, or with `as_ids`, a token reads "token_id:N".
  LogprobWriter(const Tokenizer* tokenizer, bool as_ids) : tokenizer_(tokenizer), as_ids_(as_ids || !tokenizer) {}

  // `unscored` is empty or an echoed prompt's first token. `text_offset` moves on by the characters of the tokens.
  std::string completion(std::span<const TokenId> unscored, std::span<const ScoredToken> tokens, int top,
                         size_t& text_offset) const;
  std::string chat(std::span<const ScoredToken> tokens, int top) const;
  std::string prompt(std::span<const ScoredToken> tokens, int top) const;

 private:
  std::string text_of(TokenId token) const;
  std::string chat_fields(TokenId token, float logprob) const;

  const Tokenizer* tokenizer_;
  bool as_ids_;
};

}  // namespace dunlin
