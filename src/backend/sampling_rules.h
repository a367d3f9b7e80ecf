#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/row_mask.h"
#include "backend/sampling.h"
#include "base/numbers.h"

// What the samplers of all back ends share. A token's weight is its probability over that of the likeliest token.
namespace dunlin {

// Far from every real logit, yet finite, also after a subtraction.
constexpr float kLogitBound = 1e30F;
constexpr float kBannedLogit = -2 * kLogitBound;
// Below whatever the model and the settings can make of an allowed token.
constexpr float kMaskedLogit = std::numeric_limits<float>::lowest();
// A lighter token is never drawn; all of them together weigh under 2^-22.
constexpr float kNegligibleWeight = 0x1p-40F;

struct Penalties {
  Penalties() = default;
  explicit Penalties(const SamplingParams& params)
      : presence(params.presence_penalty), frequency(params.frequency_penalty), repetition(params.repetition_penalty) {}

  constexpr bool any() const { return presence != 0 || frequency != 0 || repetition != 1; }

  // For a token of the sequence, which the reply has `count` times. The explicit fma leaves a compiler nothing to fuse,
  // so every copy of this rounds alike.
  constexpr float apply(float logit, int count) const {
    logit = logit > 0 ? logit / repetition : logit * repetition;
    if (count > 0) logit = std::fma(-frequency, static_cast<float>(count), logit) - presence;
    return std::min(std::max(logit, -kLogitBound), float{kLogitBound});
  }

  float presence = 0;
  float frequency = 0;
  float repetition = 1;
};

inline bool bans_stop_tokens(const SamplingParams& params, int reply_length) {
  return reply_length < params.min_tokens;
}

// The ban on stop tokens gives way to such a mask.
inline bool allows_only_stop_tokens(const RowMask& mask, const SamplingParams& params, int vocabulary) {
  for (TokenId token = mask.next_allowed(0); token < vocabulary; token = mask.next_allowed(token + 1)) {
    if (std::ranges::find(params.stop_tokens, token) == params.stop_tokens.end()) return false;
  }
  return true;
}

inline bool adjusts_logits(const SamplingParams& params, int reply_length) {
  return Penalties(params).any() || !params.logit_bias.empty() || bans_stop_tokens(params, reply_length);
}

inline bool is_greedy(const SamplingParams& params) { return params.temperature < std::numeric_limits<float>::min(); }

inline float lowest_weight(const SamplingParams& params) { return std::max(params.min_p, kNegligibleWeight); }

// Where in [0, 1) the draw falls among the kept weights, laid end to end in the order of their ids. Batching and
// preemption do not change it.
inline double draw_fraction(const SamplingParams& params, int reply_length) {
  return static_cast<double>(random_bits(random_bits(params.seed, 0), reply_length) >> 11) * 0x1p-53;
}

}  // namespace dunlin
