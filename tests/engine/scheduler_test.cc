#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <random>

#include "engine/fake_executor.h"

namespace dunlin {
namespace {

using testing::ElementsAre;

Request request_of(int prompt_length, int max_tokens) {
  return {.prompt = std::vector<TokenId>(prompt_length, 1), .max_tokens = max_tokens};
}

struct Rig {
  explicit Rig(const EngineLimits& limits, int depth = 1) : scheduler(limits), executor(limits, depth) {}

  // Returns the rows of each segment that it launched.
  std::vector<int> advance() {
    std::vector<int> rows;
    const std::optional<Step> step = scheduler.plan();
    if (step) {
      executor.launch(*step);
      for (const Segment& segment : step->segments) rows.push_back(segment.rows);
    }
    if (scheduler.steps_in_flight() >= (step ? executor.depth() : 1)) {
      for (const auto& [id, update] : scheduler.complete(executor.collect())) replies[id].add(update);
    }
    return rows;
  }

  Scheduler scheduler;
  FakeExecutor executor;
  std::map<RequestId, Reply> replies;
};

TEST(Scheduler, KeepsDecodingWhileALongPromptIsChunked) {
  Rig rig({kFakeVocabulary, 1000, 4, 100, 4, 16});
  rig.scheduler.add(1, request_of(10, 50));
  rig.scheduler.add(2, request_of(250, 50));
  rig.scheduler.add(3, request_of(5, 50));
  EXPECT_THAT(rig.advance(), ElementsAre(10, 90));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 99));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 61, 5));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 1, 1));
}

TEST(Scheduler, PreemptsTheNewestAndRecomputesIt) {
  Rig rig({kFakeVocabulary, 256, 4, 512, 4, 2});
  rig.scheduler.add(1, request_of(128, 2));
  rig.scheduler.add(2, request_of(7, 2));
  EXPECT_THAT(rig.advance(), ElementsAre(128, 7));
  EXPECT_THAT(rig.advance(), ElementsAre(1));
  EXPECT_THAT(rig.advance(), ElementsAre(8));
  EXPECT_EQ(rig.replies[2], fake_reply(request_of(7, 2)));
  EXPECT_EQ(rig.scheduler.stats().preemptions, 1);
}

TEST(Scheduler, GivesEveryRequestItsOwnReplyUnderAnyLoad) {
  uint64_t preemptions = 0;
  for (unsigned seed = 0; seed < 120; ++seed) {
    std::mt19937 random(seed);
    const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
    const int pages = between(1, 6);
    const EngineLimits limits{
        kFakeVocabulary, std::min(pages, 3) * kPageTokens, between(1, 6), between(1, 200), between(1, 8), pages};
    Rig rig(limits, between(1, 3));
    std::map<RequestId, Request> requests;
    for (RequestId id = 1; id <= 25; ++id) {
      Request& request = requests[id];
      request.prompt.resize(between(1, limits.max_model_len));
      for (TokenId& token : request.prompt) token = between(0, kFakeVocabulary - 1);
      request.max_tokens = between(0, limits.max_model_len - static_cast<int>(request.prompt.size()));
      if (between(0, 15) == 0) request.prompt[request.prompt.size() / 2] = kPoison;
      if (between(0, 2) == 0) request.sampling.stop_tokens = {3};
      if (between(0, 3) == 0) request.sampling.prompt_logprobs = 0;
      rig.scheduler.add(id, request);
      for (int steps = between(0, 30); steps > 0; --steps) rig.advance();
      if (between(0, 4) == 0) {
        const RequestId cancelled = between(1, static_cast<int>(id));
        rig.scheduler.cancel(cancelled);
        requests.erase(cancelled);
      }
    }
    for (int steps = 0; !rig.scheduler.idle(); ++steps) {
      ASSERT_LT(steps, 100000) << "seed " << seed;
      rig.advance();
    }
    for (const auto& [id, request] : requests) ASSERT_EQ(rig.replies[id], fake_reply(request)) << "seed " << seed;
    ASSERT_EQ(rig.scheduler.stats().pages_used, 0);
    preemptions += rig.scheduler.stats().preemptions;
  }
  EXPECT_GT(preemptions, 100);
}

}  // namespace
}  // namespace dunlin
