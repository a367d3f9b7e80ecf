#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/token.h"

namespace dunlin::grammar {

// A view of the bits that TokenConstraint::restrict_next fills.
class TokenMask {
 public:
  explicit TokenMask(std::span<uint32_t> words) : words_(words) {}

  std::span<uint32_t> words() const { return words_; }
  bool allows(TokenId token) const { return (words_[token / 32] >> (token % 32) & 1) != 0; }
  bool allows_any() const {
    return std::ranges::any_of(words_, [](uint32_t word) { return word != 0; });
  }

  void set(TokenId token, bool allowed) const {
    const uint32_t bit = 1U << (token % 32);
    words_[token / 32] = allowed ? words_[token / 32] | bit : words_[token / 32] & ~bit;
  }

  void set(std::span<const TokenId> tokens, bool allowed) const {
    for (const TokenId token : tokens) set(token, allowed);
  }

  void allow_none() const { std::ranges::fill(words_, 0); }

  void allow_all(int vocab_size) const {
    std::ranges::fill(words_, ~0U);
    if (vocab_size % 32 != 0) words_.back() = (1U << (vocab_size % 32)) - 1;
  }

 private:
  std::span<uint32_t> words_;
};

}  // namespace dunlin::grammar
