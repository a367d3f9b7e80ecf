#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "backend/row_mask.h"
#include "base/error.h"
#include "base/token_constraint.h"

namespace dunlin {

// Allows tokens by a hash of the reply so far, so a token that it misses or gets twice changes all later masks. One
// place in four is free.
class FakeConstraint final : public TokenConstraint {
 public:
  enum class Fault { kNone, kRestrictThrows, kAcceptThrows, kAllowsNothing };

  // The fault strikes at that place in the reply.
  FakeConstraint(int vocabulary, uint64_t seed, Fault fault = Fault::kNone, int place = 0)
      : vocabulary_(vocabulary), state_(seed), fault_(fault), place_(place) {}

  bool restrict_next(std::span<uint32_t> allowed) override {
    if (questions_++ != std::ssize(accepted_)) throw std::logic_error("asked twice for one place");
    if (strikes(Fault::kRestrictThrows)) fail("cannot restrict");
    std::ranges::fill(allowed, 0);
    if (vocabulary_ % RowMask::kWordTokens != 0) allowed.back() = ~0U << vocabulary_ % RowMask::kWordTokens;
    if (strikes(Fault::kAllowsNothing)) return true;
    for (TokenId token = 0; token < vocabulary_; ++token) {
      if (allows(token)) allowed[token / RowMask::kWordTokens] |= 1U << token % RowMask::kWordTokens;
    }
    return !free();
  }

  void accept(TokenId token) override {
    if (questions_ != std::ssize(accepted_) + 1) throw std::logic_error("given a token that it was not asked about");
    if (strikes(Fault::kAcceptThrows)) fail("cannot accept");
    if (!allows(token)) throw std::logic_error("given a token that it did not allow");
    advance(token);
  }

  void advance(TokenId token) {
    accepted_.push_back(token);
    state_ = random_bits(state_, token);
  }

  bool allows(TokenId token) const { return free() || (state_ / 4 + token) % 5 == 0; }
  bool fails_next() const { return fault_ != Fault::kNone && std::ssize(accepted_) == place_; }
  int questions() const { return questions_; }
  const std::vector<TokenId>& accepted() const { return accepted_; }

 private:
  bool strikes(Fault fault) const { return fault == fault_ && fails_next(); }
  bool free() const { return state_ % 4 == 0; }

  int vocabulary_;
  uint64_t state_;
  Fault fault_;
  int place_;
  int questions_ = 0;
  std::vector<TokenId> accepted_;
};

}  // namespace dunlin
