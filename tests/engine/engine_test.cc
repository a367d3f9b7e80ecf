#include "engine/engine.h"

#include <gmock/gmock.h>

#include <future>

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "engine/fake_executor.h"
#include "model/memory_plan.h"

namespace dunlin {
namespace {

constexpr EngineLimits kLimits{kFakeVocabulary, 512, 4, 64, 4, 5};

std::future<Reply> start(Generator& engine, Request request) {
  auto promise = std::make_shared<std::promise<Reply>>();
  engine.submit(std::move(request), [promise, reply = Reply()](const Update& update) mutable {
    reply.add(update);
    if (reply.finish) promise->set_value(reply);
  });
  return promise->get_future();
}

TEST(Engine, ServesManyThreadsThatSubmitAndCancel) {
  Engine engine(std::make_unique<FakeExecutor>(kLimits, 2), kLimits);
  const auto sink_alive = std::make_shared<int>();
  {
    std::vector<std::jthread> clients;
    clients.reserve(6);
    for (int client = 0; client < 6; ++client) {
      clients.emplace_back([&, client] {
        for (int i = 1; i <= 20; ++i) {
          const auto request = [&] {
            return Request{.prompt = std::vector<TokenId>(size_t{13} * i, client),
                           .max_tokens = 200,
                           .constraint = i % 3 == 0 ? std::make_shared<FakeConstraint>(kFakeVocabulary, i) : nullptr};
          };
          const RequestId doomed = engine.submit(request(), [sink_alive](const Update&) {});
          std::future<Reply> reply = start(engine, request());
          engine.cancel(doomed);
          EXPECT_EQ(reply.get(), fake_reply(request()));
        }
      });
    }
  }
  start(engine, {.prompt = {1}}).get();
  EXPECT_EQ(sink_alive.use_count(), 1);
  EXPECT_EQ(engine.stats().pages_used + engine.stats().running + engine.stats().waiting, 0);
}

TEST(Engine, RefusesWhatItCannotRun) {
  Engine engine(std::make_unique<FakeExecutor>(kLimits, 1), kLimits);
  EXPECT_THROW(start(engine, {}), Error);
  EXPECT_THROW(start(engine, {.prompt = {kFakeVocabulary}}), Error);
  EXPECT_THROW(start(engine, {.prompt = {-1}}), Error);
  EXPECT_THROW(start(engine, {.prompt = {1}, .max_tokens = 512}), Error);
  EXPECT_THROW(start(engine, {{1}, {.stop_tokens = {kFakeVocabulary}}}), Error);
  EXPECT_THROW(start(engine, {{1}, {.logit_bias = {{-1, 1}}}}), Error);
  EXPECT_THROW(start(engine, {{1}, {.prompt_logprobs = kMaxLogprobs + 1}}), Error);
  EXPECT_THROW(start(engine, {{1}, {.logit_bias = std::vector(kMaxBiasedTokens + 1, std::pair(0, 1.0F))}}), Error);
  EXPECT_EQ(start(engine, {.prompt = {1}, .max_tokens = 511}).get().tokens.size(), 511);
}

TEST(Engine, AFailedStepEndsEveryRequestAndTheHealth) {
  EngineLimits smaller = kLimits;
  smaller.max_step_rows = 1;
  Engine engine(std::make_unique<FakeExecutor>(smaller, 1), kLimits);
  EXPECT_TRUE(engine.healthy());
  EXPECT_EQ(start(engine, {.prompt = {1, 2}}).get().finish, FinishReason::kError);
  EXPECT_FALSE(engine.healthy());
  EXPECT_EQ(start(engine, {.prompt = {1}}).get().finish, FinishReason::kError);
}

std::unique_ptr<Engine> mini_engine(decltype(make_cpu_backend) make, CacheFormat cache, int step_rows, int pages) {
  const Checkpoint mini = mini_checkpoint(0);
  MemoryPlan plan = plan_memory(mini.config, mini.weights, {uint64_t{1} << 32, cache, cache, 4, step_rows});
  plan.backend.pages = pages;
  Decoder decoder(make(plan.backend, 3), mini.config, mini.weights, step_rows, plan.max_step_outputs);
  return std::make_unique<Engine>(
      std::make_unique<DecoderExecutor>(std::move(decoder)),
      EngineLimits{mini.config.vocab_size, pages * kPageTokens, 4, step_rows, plan.max_step_outputs, pages});
}

// With a vocabulary, it is constrained.
Request sampled_request(int prompt_length, int vocabulary = 0) {
  Request request{.sampling = {.top_p = 0.9, .frequency_penalty = 0.5, .seed = 7, .prompt_logprobs = 0},
                  .max_tokens = 24};
  for (int i = 0; i < prompt_length; ++i)
    request.prompt.push_back(static_cast<TokenId>(random_bits(prompt_length, i) % 256));
  if (vocabulary > 0) request.constraint = std::make_shared<FakeConstraint>(vocabulary, prompt_length);
  return request;
}

TEST(Engine, TheReferenceIsBitExactAcrossBatchingChunkingPreemptionAndMasks) {
  const auto roomy = mini_engine(make_reference_backend, CacheFormat::kFloat32, 512, 8);
  const auto cramped = mini_engine(make_reference_backend, CacheFormat::kFloat32, 37, 3);
  const auto request = [&](int length) {
    return sampled_request(length, length == 110 ? 0 : roomy->limits().vocab_size);
  };
  std::map<int, std::future<Reply>> together;
  for (const int length : {120, 110, 115}) together[length] = start(*cramped, request(length));
  for (auto& [length, pending] : together) {
    const Reply reply = pending.get();
    EXPECT_EQ(reply.finish, FinishReason::kLength);
    EXPECT_EQ(reply, start(*roomy, request(length)).get());
  }
  EXPECT_GT(cramped->stats().preemptions, 0);
}

TEST(Engine, TheCpuDeviceIsDeterministicForASchedule) {
  const auto engine = mini_engine(make_cpu_backend, CacheFormat::kFp8, 200, 8);
  const Reply first = start(*engine, sampled_request(700)).get();
  EXPECT_EQ(first.tokens.size(), 24);
  EXPECT_EQ(start(*engine, sampled_request(700)).get(), first);
}

}  // namespace
}  // namespace dunlin
