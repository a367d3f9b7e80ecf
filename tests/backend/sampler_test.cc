#include <gmock/gmock.h>

#include <numeric>
#include <utility>

#include "backend/samplers.h"
#include "base/numbers.h"

namespace dunlin::suite {
namespace {

using testing::ElementsAre;

// Gives the same logits to a sequence, step after step.
StepResult generate(const Subject& subject, const std::vector<float>& logits, const SamplingParams& params, int count,
                    const std::vector<TokenId>& tokens = {0}, int prompt_length = 1,
                    std::span<const RowMask> masks = {}) {
  BackendPlan plan = plan_for_rows(1, 32);
  plan.max_tokens = static_cast<int>(tokens.size()) + count;
  plan.vocabulary = static_cast<int>(logits.size());
  const auto backend = subject.make(plan);
  const auto tensor = backend->make_tensor(1, plan.vocabulary);
  Step step{{{0, tokens, prompt_length, static_cast<int>(tokens.size()) - 1, params}},
            std::vector<PageGrant>(divide_up(plan.max_tokens, kPageTokens)),
            {{0, 1, 1}}};
  StepResult outputs;
  for (int i = 0; i < count; ++i, step.starts.clear(), step.grants.clear()) {
    backend->begin_step(step);
    backend->write(*tensor, logits);
    backend->sample(*tensor, masks);
    outputs.push_back(backend->finish_step().at(0));
  }
  return outputs;
}

StepResult generate_among(const std::vector<TokenId>& allowed, const Subject& subject, const std::vector<float>& logits,
                          const SamplingParams& params, int count) {
  RowMask mask{0, std::vector<uint32_t>(RowMask::words_for(static_cast<int>(logits.size())))};
  for (const TokenId token : allowed) mask.allow(token);
  return generate(subject, logits, params, count, {0}, 1, {&mask, 1});
}

std::vector<TokenId> tokens_of(const StepResult& outputs) {
  std::vector<TokenId> tokens;
  for (const RowOutput& output : outputs) tokens.push_back(output.token.token);
  return tokens;
}

// The definition, by sorting.
std::vector<double> probabilities(const std::vector<float>& logits, const SamplingParams& params) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
  std::vector<double> weights(logits.size());
  for (int rank = 0; std::cmp_less(rank, order.size()) && (params.top_k == 0 || rank < params.top_k); ++rank) {
    const double weight = std::exp((logits[order[rank]] - logits[order[0]]) / params.temperature);
    if (weight >= params.min_p) weights[order[rank]] = weight;
  }
  const double needed = params.top_p * std::accumulate(weights.begin(), weights.end(), 0.0);
  double mass = 0;
  for (const int token : order) {
    if (mass >= needed) weights[token] = 0;
    mass += weights[token];
  }
  for (double& weight : weights) weight /= mass;
  return weights;
}

TEST(Sampler, DrawsFromTheFilteredDistribution) {
  const int draws = affordable_draws();
  const std::vector<float> logits = Random(1).normal(139, 2);
  const std::vector<SamplingParams> cases{{},
                                          {.temperature = 0.5, .top_p = 0.9},
                                          {.temperature = 3, .top_k = 7},
                                          {.min_p = 0.1},
                                          {.temperature = 2, .top_p = 0.6, .top_k = 20, .min_p = 0.02},
                                          {.top_p = 1e-6},
                                          {.temperature = 1e-30}};
  for (const auto& [name, subject] : samplers()) {
    for (const SamplingParams& params : cases) {
      const std::vector<TokenId> drawn = tokens_of(generate(subject, logits, params, draws));
      const std::vector<double> expected = probabilities(logits, params);
      for (TokenId token = 0; std::cmp_less(token, logits.size()); ++token) {
        const double mean = draws * expected[token];
        EXPECT_NEAR(std::ranges::count(drawn, token), mean, mean == 0 ? 0 : 2 + 4.5 * std::sqrt(mean))
            << name << ", case " << &params - cases.data() << ", token " << token;
      }
    }
  }
}

TEST(Sampler, DrawsDependOnlyOnTheSeedAndThePlaceInTheReply) {
  const std::vector<float> logits = Random(2).normal(500);
  for (const auto& [name, subject] : samplers()) {
    const std::vector<TokenId> whole = tokens_of(generate(subject, logits, {.seed = 5}, 4));
    EXPECT_THAT(tokens_of(generate(subject, logits, {.seed = 5}, 2, {9, 9, whole[0], whole[1]}, 2)),
                ElementsAre(whole[2], whole[3]));
    EXPECT_NE(tokens_of(generate(subject, logits, {.seed = 6}, 4)), whole);
  }
}

TEST(Sampler, AppliesPenaltiesBiasAndBans) {
  const std::vector<float> logits{4, 3.5, 2.2, -1, 1};
  for (const auto& entry : samplers()) {
    const auto greedy = [&](SamplingParams params, const std::vector<TokenId>& tokens = {0}) {
      params.temperature = 0;
      return tokens_of(generate(entry.second, logits, params, 4, tokens));
    };
    EXPECT_THAT(greedy({}), ElementsAre(0, 0, 0, 0));
    // Presence and frequency count the reply only; repetition also the prompt.
    EXPECT_THAT(greedy({.presence_penalty = 2}), ElementsAre(0, 1, 2, 0));
    EXPECT_THAT(greedy({.frequency_penalty = 0.3}), ElementsAre(0, 0, 1, 0));
    EXPECT_THAT(greedy({.frequency_penalty = 0.3}, {0, 0, 0}), ElementsAre(1, 0, 1, 0));
    EXPECT_THAT(greedy({.repetition_penalty = 2}), ElementsAre(1, 2, 0, 0));
    EXPECT_THAT(greedy({.repetition_penalty = 1e-40}), ElementsAre(0, 0, 0, 0));
    EXPECT_THAT(greedy({.logit_bias = {{3, 6}}}), ElementsAre(3, 3, 3, 3));
    EXPECT_THAT(greedy({.min_tokens = 2, .stop_tokens = {0, 1}}), ElementsAre(2, 2, 0, 0));
  }
}

TEST(Sampler, DrawsUnderAMaskAsIfTheModelHadNoOtherTokens) {
  const std::vector<TokenId> allowed{0, 7, 31, 32, 100, 255, 256, 298};
  const std::vector<float> few = Random(4).normal(allowed.size());
  std::vector<float> logits = Random(5).normal(299, 1, 50);
  for (size_t i = 0; i < few.size(); ++i) logits[allowed[i]] = few[i];
  for (const auto& [name, subject] : samplers()) {
    for (const SamplingParams& params : {SamplingParams{.temperature = 0},
                                         {.temperature = 1000},
                                         {.top_k = 3},
                                         {.top_k = 20},
                                         {.top_p = 0.7},
                                         {.min_p = 0.3}}) {
      std::vector<TokenId> expected = tokens_of(generate(subject, few, params, 12));
      for (TokenId& token : expected) token = allowed[token];
      EXPECT_EQ(tokens_of(generate_among(allowed, subject, logits, params, 12)), expected) << name;
    }
  }
}

TEST(Sampler, NoSettingBringsBackAMaskedToken) {
  const std::vector<float> logits{3e38, 5, -3e38, 0};
  const std::vector<SamplingParams> cases{{.temperature = 0},
                                          {.temperature = 1e-30},
                                          {.temperature = 1000, .top_p = 1e-6, .top_k = 2, .min_p = 1},
                                          {.logit_bias = {{1, 100}, {2, -100}}},
                                          {.presence_penalty = 2, .frequency_penalty = 2, .repetition_penalty = 1000},
                                          {.repetition_penalty = 0.001},
                                          {.min_tokens = 9, .stop_tokens = {2}}};
  for (const auto& [name, subject] : samplers()) {
    for (const SamplingParams& params : cases) {
      EXPECT_THAT(tokens_of(generate_among({2}, subject, logits, params, 3)), ElementsAre(2, 2, 2))
          << name << ", case " << &params - cases.data();
    }
  }
}

TEST(Sampler, BansStopTokensOnlyIfTheMaskAllowsAnother) {
  const std::vector<float> logits{9, 1, 2, -5};
  const SamplingParams params{.temperature = 0, .min_tokens = 1, .stop_tokens = {1, 2}};
  for (const auto& [name, subject] : samplers()) {
    EXPECT_THAT(tokens_of(generate_among({1, 2, 3}, subject, logits, params, 2)), ElementsAre(3, 2)) << name;
    // Token 20 is past the vocabulary.
    EXPECT_THAT(tokens_of(generate_among({1, 2, 20}, subject, logits, params, 2)), ElementsAre(2, 2)) << name;
  }
}

TEST(Sampler, ReportsLogprobsFromBeforeTheMask) {
  const std::vector<float> logits{3, 2, 1};
  for (const auto& [name, subject] : samplers()) {
    const ScoredToken scored = generate_among({2}, subject, logits, {.logprobs = 1}, 1)[0].token;
    EXPECT_NEAR(scored.logprob, std::log(probabilities(logits, {})[2]), 1e-5) << name;
    EXPECT_EQ(scored.rank, 3);
    EXPECT_EQ(scored.top.at(0).token, 0);
  }
}

TEST(Sampler, ReportsTheModelsOwnLogprobs) {
  const std::vector<float> logits = Random(3).normal(200064, 3);
  const std::vector<double> expected = probabilities(logits, {});
  const auto best = static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
  for (const auto& [name, subject] : samplers()) {
    const SamplingParams params{.temperature = 0.1, .logit_bias = {{200063, 100}}, .logprobs = 3};
    const ScoredToken scored = generate(subject, logits, params, 1)[0].token;
    EXPECT_EQ(scored.token, 200063);
    EXPECT_NEAR(scored.logprob, std::log(expected[200063]), 1e-5) << name;
    EXPECT_EQ(scored.rank, std::ranges::count_if(logits, [&](float logit) { return logit >= logits[200063]; }));
    ASSERT_EQ(scored.top.size(), 3);
    EXPECT_EQ(scored.top[0].token, best);
    EXPECT_NEAR(scored.top[2].logprob, std::log(expected[scored.top[2].token]), 1e-5);
    EXPECT_EQ(std::ranges::count_if(logits, [&](float logit) { return logit > logits[scored.top[2].token]; }), 2);
  }
}

// A device takes such a start in several pieces.
TEST(Sampler, PenalisesEveryTokenOfAVeryVariedPrompt) {
  constexpr int kLength = 140000;
  std::vector<TokenId> prompt(kLength);
  std::iota(prompt.begin(), prompt.end(), 0);
  prompt[777] = 0;
  for (const auto& [name, subject] : samplers()) {
    const SamplingParams params{.temperature = 0, .repetition_penalty = 2};
    EXPECT_THAT(tokens_of(generate(subject, std::vector<float>(kLength, 1), params, 2, prompt, kLength)),
                ElementsAre(777, 0));
  }
}

TEST(Sampler, FlagsEveryNonFiniteLogit) {
  for (const auto& [name, subject] : samplers()) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      for (const int place : {0, 17, 36}) {
        std::vector<float> logits(37);
        logits[place] = bad;
        for (const SamplingParams& params :
             {SamplingParams{.temperature = 0}, {.top_p = 0.5, .top_k = 3, .logprobs = 2}}) {
          EXPECT_FALSE(generate(subject, logits, params, 2)[1].finite) << name << " " << bad << " " << place;
        }
      }
    }
  }
}

TEST(Sampler, FlagsASequenceWhoseEarlierHeadWasNotFiniteAndNoOther) {
  const HeadColumns columns({1, 1, 64});
  BackendPlan plan = plan_for_rows(3, 32);
  plan.cache = CacheLayout({1, 1, 64}, {{true}}, CacheFormat::kFp8, CacheFormat::kFp8);
  plan.pages = plan.slots = plan.vocabulary = 2;
  for (const auto& [name, subject] : samplers()) {
    for (const int column : {columns.key, columns.value, columns.index_query, columns.index_key}) {
      const auto backend = subject.make(plan);
      std::vector<float> values(size_t{3} * columns.end);
      values[column] = NAN;
      const auto heads = tensor_of(*backend, values, columns.end);
      const auto ones = backend->load_vector(std::vector<float>(64, 1));
      const auto no_rotation = backend->load_vector({});
      backend->begin_step({{{0, {0, 0}, 2}, {1, {0}, 1}}, {{0, 0}, {1, 1}}, {{0, 2, 1}, {1, 1, 1}}});
      backend->norm_rotate_store(0, {nullptr, nullptr, ones.get(), ones.get(), 1e-6, no_rotation.get()}, *heads);
      backend->keep_output_rows({});
      backend->sample(*tensor_of(*backend, {1, 2, 3, 4}, 2));
      const StepResult result = backend->finish_step();
      EXPECT_FALSE(result.at(0).finite) << name << " " << column;
      EXPECT_TRUE(result.at(1).finite);

      backend->begin_step(step_of_rows(1));
      backend->sample(*tensor_of(*backend, {1, 2}, 2));
      EXPECT_TRUE(backend->finish_step().at(0).finite) << "the slot's next sequence";
    }
  }
}

}  // namespace
}  // namespace dunlin::suite
