#pragma once

#include <cstdint>
#include <span>

#include "base/token.h"

namespace dunlin {

// Says which tokens may come next in one reply. One thread uses it at a time. Either method may throw an Error, which
// fails that reply alone.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Returns false if any token may come. Otherwise it fills `allowed`, which has a bit for each of the model's tokens:
  // token t is bit t % 32 of word t / 32. At least one is set.
  virtual bool restrict_next(std::span<uint32_t> allowed) = 0;

  // Takes each token of the reply once, in order.
  virtual void accept(TokenId token) = 0;
};

}  // namespace dunlin
