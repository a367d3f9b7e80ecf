#pragma once

#include <span>
#include <vector>

#include "backend/host/slots.h"
#include "backend/row_mask.h"

namespace dunlin::host {

// The two passes over a vocabulary that a back end vectorises.
struct LogitMath {
  // NaN if any value is not finite.
  float (*maximum)(const float* values, int count);
  // out = exp((values - shift) * scale). Returns the sum.
  float (*exponentiate)(const float* values, int count, float shift, float scale, float* out);
};

// Turns one row of logits into a token, in time linear in the vocabulary. One thread uses it at a time.
class Sampler {
 public:
  explicit Sampler(LogitMath math) : math_(math) {}

  // Scores the token after `position`, or samples one if the slot has none yet. The draw depends only on the seed and
  // the reply's length, so batching and preemption do not change it. `mask` may be null. May overwrite the logits.
  RowOutput next(std::span<float> logits, const Slot& slot, int position, const RowMask* mask);

 private:
  enum class Measure { kCount, kMass };

  TokenId choose(std::span<float> logits, float maximum, const Slot& slot, const RowMask* mask);
  float cutoff(float floor, Measure measure, double target);

  LogitMath math_;
  std::vector<float> adjusted_;
  std::vector<float> weights_;
  std::vector<float> candidates_;
};

}  // namespace dunlin::host
