#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/token.h"

namespace dunlin {

constexpr int kNoLogprobs = -1;
// A device keeps room for this many, for each row and each sequence.
constexpr int kMaxLogprobs = 20;
constexpr int kMaxBiasedTokens = 2047;

// vLLM's meanings and order: bias, bans, penalties, temperature, min_p, top_k, top_p. The last four see only what a
// row's mask allows. Log-probabilities are the model's own, from before all of these and the mask. Whoever fills this
// in checks the ranges.
struct SamplingParams {
  float temperature = 1;  // 0 is greedy
  float top_p = 1;
  int top_k = 0;  // 0 keeps all
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  uint64_t seed = 0;
  std::vector<std::pair<TokenId, float>> logit_bias;
  int min_tokens = 0;
  std::vector<TokenId> stop_tokens;  // end the reply; banned before min_tokens, unless a mask allows no other
  int logprobs = kNoLogprobs;        // how many of the likeliest tokens to list beside each generated one
  int prompt_logprobs = kNoLogprobs;
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;
};

// A generated or prompt token. The other fields are set only when log-probabilities were asked for.
struct ScoredToken {
  TokenId token = 0;
  float logprob = 0;
  int rank = 0;                   // 1 for the likeliest token
  std::vector<TokenLogprob> top;  // likeliest first
};

}  // namespace dunlin
