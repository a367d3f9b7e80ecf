#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "base/numbers.h"
#include "base/token.h"

namespace dunlin {

// The tokens that one output row of a step may sample: at least one. Bits past the vocabulary mean nothing, and a row
// that scores a known token ignores its mask.
struct RowMask {
  static constexpr int kWordTokens = 32;

  static constexpr int words_for(int vocabulary) { return divide_up(vocabulary, kWordTokens); }

  void allow(TokenId token) { words[token / kWordTokens] |= 1U << token % kWordTokens; }
  bool allows(TokenId token) const { return (words[token / kWordTokens] >> token % kWordTokens & 1) != 0; }

  // The lowest from `first` on. If there is none, a number past the vocabulary.
  TokenId next_allowed(TokenId first) const {
    for (; first / kWordTokens < std::ssize(words); first += kWordTokens - first % kWordTokens) {
      const uint32_t rest = words[first / kWordTokens] >> first % kWordTokens;
      if (rest != 0) return first + std::countr_zero(rest);
    }
    return first;
  }

  int row = 0;                  // as in StepResult
  std::vector<uint32_t> words;  // token t is bit t % 32 of word t / 32
};

}  // namespace dunlin
