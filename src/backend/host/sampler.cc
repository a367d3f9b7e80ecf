#include "backend/host/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "backend/sampling_rules.h"
#include "base/numbers.h"

namespace dunlin::host {
namespace {

void apply_mask(std::span<float> logits, const RowMask& mask) {
  // With a table in place of shifts, any instruction set vectorises the loop.
  static constexpr auto kBits = [] {
    std::array<uint32_t, RowMask::kWordTokens> bits{};
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = uint32_t{1} << i;
    return bits;
  }();
  const size_t whole_words = logits.size() / kBits.size();
  for (size_t index = 0; index < whole_words; ++index) {
    const uint32_t word = mask.words[index];
    float* own = &logits[index * kBits.size()];
    if (word == 0) {
      std::fill_n(own, kBits.size(), kMaskedLogit);
    } else if (word != ~0U) {
      for (size_t i = 0; i < kBits.size(); ++i) own[i] = (word & kBits[i]) != 0 ? own[i] : kMaskedLogit;
    }
  }
  for (size_t token = whole_words * kBits.size(); token < logits.size(); ++token) {
    if (!mask.allows(static_cast<TokenId>(token))) logits[token] = kMaskedLogit;
  }
}

void adjust(std::span<float> logits, const Slot& slot, const RowMask* mask) {
  const SamplingParams& params = slot.sampling;
  for (const auto& [token, bias] : params.logit_bias) logits[token] += bias;
  const Penalties penalties(params);
  for (const auto& [token, count] : slot.reply_counts) logits[token] = penalties.apply(logits[token], count);
  if (bans_stop_tokens(params, slot.reply_length()) &&
      (mask == nullptr || !allows_only_stop_tokens(*mask, params, static_cast<int>(logits.size())))) {
    for (const TokenId token : params.stop_tokens) logits[token] = kBannedLogit;
  }
  if (mask != nullptr) apply_mask(logits, *mask);
}

// Ties go to the lower id.
std::vector<TokenLogprob> likeliest(std::span<const float> logits, size_t count) {
  std::vector<TokenLogprob> top;
  for (size_t token = 0; count > 0 && token < logits.size(); ++token) {
    if (top.size() == count && logits[token] <= top.back().logprob) continue;
    if (top.size() == count) top.pop_back();
    const auto place = std::ranges::upper_bound(top, logits[token], std::greater(), &TokenLogprob::logprob);
    top.insert(place, {static_cast<TokenId>(token), logits[token]});
  }
  return top;
}

}  // namespace

RowOutput Sampler::next(std::span<float> logits, const Slot& slot, int position, const RowMask* mask) {
  const int vocabulary = static_cast<int>(logits.size());
  const float maximum = math_.maximum(logits.data(), vocabulary);
  if (slot.damaged || std::isnan(maximum)) return {.finite = false};

  const bool known = std::cmp_less(position + 1, slot.tokens.size());
  ScoredToken scored{.token = known ? slot.tokens[position + 1] : choose(logits, maximum, slot, mask)};
  const int listed = known ? slot.sampling.prompt_logprobs : slot.sampling.logprobs;
  if (listed == kNoLogprobs) return {scored};

  weights_.resize(vocabulary);
  const float normaliser = std::log(math_.exponentiate(logits.data(), vocabulary, maximum, 1, weights_.data()));
  const float own = logits[scored.token];
  scored.logprob = own - maximum - normaliser;
  scored.rank = 1 + static_cast<int>(std::ranges::count_if(logits, [own](float logit) { return logit > own; }));
  scored.top = likeliest(logits, listed);
  for (TokenLogprob& entry : scored.top) entry.logprob = entry.logprob - maximum - normaliser;
  return {std::move(scored)};
}

TokenId Sampler::choose(std::span<float> logits, float maximum, const Slot& slot, const RowMask* mask) {
  const SamplingParams& params = slot.sampling;
  const int vocabulary = static_cast<int>(logits.size());
  if (mask != nullptr || adjusts_logits(params, slot.reply_length())) {
    if (params.logprobs != kNoLogprobs) {  // those are of the logits as they came
      adjusted_.assign(logits.begin(), logits.end());
      logits = adjusted_;
    }
    adjust(logits, slot, mask);
    maximum = math_.maximum(logits.data(), vocabulary);
  }
  const auto best = [&] { return static_cast<TokenId>(std::ranges::find(logits, maximum) - logits.begin()); };
  if (is_greedy(params)) return best();

  weights_.resize(vocabulary);
  math_.exponentiate(logits.data(), vocabulary, maximum, 1 / params.temperature, weights_.data());
  float floor = lowest_weight(params);
  if (params.top_k > 0 && params.top_k < vocabulary) floor = cutoff(floor, Measure::kCount, params.top_k);
  if (params.top_p < 1) floor = cutoff(floor, Measure::kMass, params.top_p);

  // Sums by groups, so that the long pass has no chain of dependent additions.
  constexpr int kGroup = 64;
  const auto kept = [&](int token) { return weights_[token] >= floor ? weights_[token] : 0; };
  candidates_.assign(divide_up(vocabulary, kGroup), 0);
  for (int first = 0; first < vocabulary; first += kGroup) {
    float sum = 0;
    for (int token = first; token < std::min(first + kGroup, vocabulary); ++token) sum += kept(token);
    candidates_[first / kGroup] = sum;
  }
  double left =
      draw_fraction(params, slot.reply_length()) * std::accumulate(candidates_.begin(), candidates_.end(), 0.0);
  int group = 0;
  for (; std::cmp_less(group, candidates_.size()) && left >= candidates_[group]; ++group) left -= candidates_[group];
  for (int token = group * kGroup; token < vocabulary; ++token) {
    left -= kept(token);
    if (left < 0) return token;
  }
  return best();  // rounding left the draw just past the end
}

// Among the weights from `floor` up, taken in falling order: the one at which their count reaches `target`, or their
// mass reaches that share of the whole. Weights equal to it are kept too. A histogram leaves only one bucket to sort.
float Sampler::cutoff(float floor, Measure measure, double target) {
  constexpr int kShift = 19;  // sixteen buckets to an octave
  constexpr auto bucket_of = [](float weight) { return std::bit_cast<uint32_t>(weight) >> kShift; };
  const auto amount = [measure](float weight) { return measure == Measure::kCount ? 1.0 : weight; };

  std::array<double, bucket_of(2.0F)> buckets{};
  for (const float weight : weights_) {
    if (weight >= floor) buckets[bucket_of(weight)] += amount(weight);
  }
  if (measure == Measure::kMass) target *= std::accumulate(buckets.begin(), buckets.end(), 0.0);
  uint32_t bucket = bucket_of(1.0F);
  for (; bucket > 0 && buckets[bucket] < target; --bucket) target -= buckets[bucket];

  candidates_.clear();
  for (const float weight : weights_) {
    if (bucket_of(weight) == bucket && weight >= floor) candidates_.push_back(weight);
  }
  std::ranges::sort(candidates_, std::greater());
  for (const float weight : candidates_) {
    target -= amount(weight);
    if (target <= 0) return weight;
  }
  return candidates_.empty() ? floor : candidates_.back();
}

}  // namespace dunlin::host
