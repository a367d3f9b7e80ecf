#include "selftest/sampling_checks.h"

#include <utility>

namespace dunlin::suite {
namespace {

// Rounding can change a token only where a draw or a cut falls within a few roundings of the border between two. With
// this few borders, about one seed in 100,000 does.
constexpr int kLikelyTokens = 48;
constexpr float kUnlikelyLogit = -25;

// Likely tokens come in fours: two that tie, and two that differ from them only in the last digits of their weights.
// With a flat row, every weight is 1 and every sum exact, so there a draw among all of the tokens can be compared.
std::vector<float> random_logits(Random& random, const std::vector<TokenId>& likely, int vocabulary, bool flat) {
  std::vector<float> logits(vocabulary, kUnlikelyLogit);
  if (flat) return logits;
  const std::vector<float> levels = random.normal(kLikelyTokens / 4, 0.5, 3);
  for (int i = 0; i < kLikelyTokens; ++i) logits[likely[i]] = levels[i / 4] + static_cast<float>(i % 4 % 3) * 0x1p-16F;
  return logits;
}

struct Sequence {
  SamplingParams params;
  bool flat = false;
  // It has a mask if either is set: of this share of all tokens, and of these.
  double allowed_share = 0;
  std::vector<TokenId> allowed;
};

// The bits past the vocabulary are set, to show that they mean nothing.
RowMask random_mask(Random& random, const Sequence& sequence, int row, int vocabulary) {
  constexpr int kScale = 1 << 16;
  RowMask mask{row, std::vector<uint32_t>(RowMask::words_for(vocabulary))};
  for (TokenId token = 0; token < std::ssize(mask.words) * RowMask::kWordTokens; ++token) {
    if (token >= vocabulary || random.between(0, kScale - 1) < sequence.allowed_share * kScale) mask.allow(token);
  }
  for (const TokenId token : sequence.allowed) mask.allow(token);
  return mask;
}

std::vector<RowMask> random_masks(Random& random, const std::vector<Sequence>& sequences, const Step& step,
                                  int vocabulary) {
  std::vector<RowMask> masks;
  int row = 0;
  for (const Segment& segment : step.segments) {
    const Sequence& sequence = sequences[segment.slot];
    const bool masked = sequence.allowed_share > 0 || !sequence.allowed.empty();
    for (const int end = row + segment.outputs; row < end; ++row) {
      if (masked) masks.push_back(random_mask(random, sequence, row, vocabulary));
    }
  }
  return masks;
}

struct Sampled {
  void add(const StepResult& result) {
    for (const auto& [scored, finite] : result) {
      choices.insert(choices.end(), {finite ? 1 : 0, scored.token, scored.rank});
      logprobs.push_back(scored.logprob);
      for (const TokenLogprob& entry : scored.top) {
        choices.push_back(entry.token);
        logprobs.push_back(entry.logprob);
      }
    }
  }

  std::vector<int> choices;
  std::vector<float> logprobs;
};

using MakeSequences = std::vector<Sequence> (*)(const std::vector<TokenId>& likely);

// Each sequence resumes with a token of its reply, and gets the same logits in each step, so that penalties tell. A
// step begins before the one before it is finished. Every third step has no masks.
Sampled run_sampling(const MakeBackend& make, MakeSequences make_sequences, int vocabulary, int steps) {
  constexpr int kPromptLength = 20;
  Random random(11);
  std::vector<TokenId> likely(kLikelyTokens);
  for (TokenId& token : likely) token = random.between(0, vocabulary - 1);
  likely.front() = 0;
  likely.back() = vocabulary - 1;
  const std::vector<Sequence> sequences = make_sequences(likely);
  const int slots = static_cast<int>(sequences.size());

  Step step;
  std::vector<float> first_logits;
  std::vector<float> later_logits;
  for (int slot = 0; slot < slots; ++slot) {
    SlotStart start{
        slot, {likely.begin(), likely.begin() + kPromptLength + 1}, kPromptLength, 0, sequences[slot].params};
    start.sampling.seed = slot;
    const int outputs = start.sampling.prompt_logprobs == kNoLogprobs ? 1 : 3;
    start.cached = kPromptLength + 1 - outputs;
    step.starts.push_back(std::move(start));
    step.grants.push_back({slot, 0});
    step.segments.push_back({slot, outputs, outputs});
    const std::vector<float> logits = random_logits(random, likely, vocabulary, sequences[slot].flat);
    for (int row = 0; row < outputs; ++row) first_logits.insert(first_logits.end(), logits.begin(), logits.end());
    later_logits.insert(later_logits.end(), logits.begin(), logits.end());
  }

  BackendPlan plan = plan_for_rows(static_cast<int>(first_logits.size() / vocabulary), 32);
  plan.slots = slots;
  plan.max_tokens = kPromptLength + 1 + steps;
  plan.vocabulary = vocabulary;
  const auto backend = make(plan);
  const auto logits = backend->make_tensor(plan.max_rows, vocabulary);
  Sampled sampled;
  for (int index = 0; index < steps; ++index) {
    const auto masks = index % 3 == 2 ? std::vector<RowMask>() : random_masks(random, sequences, step, vocabulary);
    backend->begin_step(std::exchange(step, {}));
    backend->write(*logits, index == 0 ? first_logits : later_logits);
    if (index > 0 && !masks.empty()) sampled.add(backend->finish_step());  // the engine's order
    backend->sample(*logits, masks);
    if (index > 0 && masks.empty()) sampled.add(backend->finish_step());
    for (int slot = 0; slot < slots; ++slot) step.segments.push_back({slot, 1, 1});
  }
  sampled.add(backend->finish_step());
  return sampled;
}

double compare(const Subject& subject, MakeSequences make_sequences, int vocabulary, int steps) {
  const Sampled actual = run_sampling(subject.make, make_sequences, vocabulary, steps);
  const Sampled expected = run_sampling(reference, make_sequences, vocabulary, steps);
  // The sum of the weights: an exponential and an addition for each likely token, and all the others may get lost.
  const double sum_error = (kLikelyTokens + 16) * kFloat32Roundoff + vocabulary * std::exp(kUnlikelyLogit);
  const auto bound = [&](size_t i) { return 2 * (sum_error + 4 * kFloat32Roundoff * std::abs(expected.logprobs[i])); };
  return std::max(inequality(actual.choices, expected.choices), worst_error(actual.logprobs, expected.logprobs, bound));
}

std::vector<Sequence> every_setting(const std::vector<TokenId>& likely) {
  const std::vector most(likely.begin(), likely.end() - 3);
  return {{{.temperature = 0, .logprobs = 0}},
          {{.logprobs = kMaxLogprobs}},
          {{.temperature = 0.7, .top_p = 0.5}},
          {{.top_k = 1}},
          {{.top_k = 7}},
          {{.temperature = 1.3, .top_p = 0.8, .top_k = 22, .min_p = 0.05}},
          {{.min_p = 0.6, .logprobs = 1, .prompt_logprobs = 2}},
          {{.temperature = 0, .presence_penalty = 0.4, .frequency_penalty = 0.3, .repetition_penalty = 1.2}},
          {{.top_p = 0.3, .frequency_penalty = -2}},
          {{.top_k = 9, .logit_bias = {{likely[30], 2.5}, {likely[2], -100}, {likely[41], 3}}, .logprobs = 2}},
          {{.top_k = 2, .min_tokens = 2, .stop_tokens = most}},
          {{.top_p = 0.9, .top_k = 5, .logprobs = 3}, true}};
}

std::vector<Sequence> masked_settings(const std::vector<TokenId>& likely) {
  const std::vector few(likely.end() - 9, likely.end());
  return {{.params = {.temperature = 0, .logprobs = 2}, .allowed_share = 0.3},
          {.params = {.top_p = 0.9}},
          {.params = {.logprobs = 1, .prompt_logprobs = 2}, .allowed_share = 0.5},
          {.params = {.temperature = 1.3, .top_p = 0.8, .top_k = 7, .min_p = 0.05}, .allowed_share = 0.5},
          {.params = {.top_k = 40}, .allowed = few},
          {.params = {.frequency_penalty = -2, .logit_bias = {{likely[2], 100}}}, .allowed = few},
          {.params = {.min_tokens = 9, .stop_tokens = {few.begin() + 2, few.end()}}, .allowed = few},
          {.params = {.temperature = 0.2, .min_tokens = 9, .stop_tokens = likely}, .allowed = few},
          {.params = {.logprobs = 0}, .flat = true, .allowed_share = 0.02},
          {.params = {.top_p = 0.5}, .flat = true, .allowed = {likely.back()}}};
}

std::vector<Sequence> one_masked_sequence(const std::vector<TokenId>& /*likely*/) {
  return {{.flat = true, .allowed_share = 0.001}};
}

std::vector<Sequence> one_sequence(const std::vector<TokenId>& /*likely*/) {
  return {{{.top_p = 0.95, .top_k = 40, .logprobs = 5}}};
}

std::vector<Sequence> one_flat_sequence(const std::vector<TokenId>& /*likely*/) { return {{{.logprobs = 0}, true}}; }

}  // namespace

double check_sampling(const Subject& subject, int vocabulary, int steps) {
  return compare(subject, every_setting, vocabulary, steps);
}

double check_masked_sampling(const Subject& subject, int vocabulary, int steps) {
  return compare(subject, masked_settings, vocabulary, steps);
}

Checks sampling_checks() {
  using std::placeholders::_1;
  return {{"sample_every_setting", std::bind(check_sampling, _1, 4099, 6)},
          {"sample_every_setting_real_vocabulary", std::bind(check_sampling, _1, 200064, 1)},
          {"sample_masks", std::bind(check_masked_sampling, _1, 4099, 4)},
          {"sample_masks_real_vocabulary", std::bind(compare, _1, one_masked_sequence, 200064, 2)},
          {"sample_one_row_real_vocabulary", std::bind(compare, _1, one_sequence, 200064, 3)},
          {"sample_flat_large_vocabulary", std::bind(compare, _1, one_flat_sequence, 300001, 4)}};
}

}  // namespace dunlin::suite
