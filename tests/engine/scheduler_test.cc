#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <random>

#include "engine/fake_executor.h"
#include "engine/stepper.h"

namespace dunlin {
namespace {

using testing::ElementsAre;
using Fault = FakeConstraint::Fault;

constexpr EngineLimits kRoomy{kFakeVocabulary, 1000, 4, 100, 4, 16};

Request request_of(int prompt_length, int max_tokens) {
  return {.prompt = std::vector<TokenId>(prompt_length, 1), .max_tokens = max_tokens};
}

// The first token has a mask.
Request constrained(Request request, Fault fault = Fault::kNone, int place = 0) {
  request.constraint = std::make_shared<FakeConstraint>(kFakeVocabulary, 1, fault, place);
  return request;
}

const FakeConstraint& constraint_of(const Request& request) {
  return dynamic_cast<const FakeConstraint&>(*request.constraint);
}

struct Rig {
  explicit Rig(const EngineLimits& limits, int depth = 1)
      : executor(new FakeExecutor(limits, depth)), stepper(std::unique_ptr<Executor>(executor), limits) {}

  // Returns the rows of each segment that it launched.
  std::vector<int> advance() {
    std::vector<int> rows;
    const std::optional<Step> step = stepper.plan();
    if (step) {
      for (const Segment& segment : step->segments) rows.push_back(segment.rows);
    }
    for (const auto& [id, update] : stepper.run(step)) {
      replies[id].add(update);
      errors[id] = update.error;
    }
    return rows;
  }

  void drain() {
    while (!stepper.idle()) advance();
  }

  FakeExecutor* executor;
  Stepper stepper;
  std::map<RequestId, std::string> errors;
  std::map<RequestId, Reply> replies;
};

TEST(Scheduler, KeepsDecodingWhileALongPromptIsChunked) {
  Rig rig(kRoomy);
  rig.stepper.add(1, request_of(10, 50));
  rig.stepper.add(2, request_of(250, 50));
  rig.stepper.add(3, request_of(5, 50));
  EXPECT_THAT(rig.advance(), ElementsAre(10, 90));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 99));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 61, 5));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 1, 1));
}

TEST(Scheduler, PreemptsTheNewestAndRecomputesIt) {
  Rig rig({kFakeVocabulary, 256, 4, 512, 4, 2});
  rig.stepper.add(1, request_of(128, 2));
  rig.stepper.add(2, request_of(7, 2));
  EXPECT_THAT(rig.advance(), ElementsAre(128, 7));
  EXPECT_THAT(rig.advance(), ElementsAre(1));
  EXPECT_THAT(rig.advance(), ElementsAre(8));
  EXPECT_EQ(rig.replies[2], fake_reply(request_of(7, 2)));
  EXPECT_EQ(rig.stepper.stats().preemptions, 1);
}

TEST(Constraints, DelayOnlyTheSamplingOfTheirOwnSteps) {
  Rig rig(kRoomy, 2);
  rig.stepper.add(1, request_of(1, 5));
  rig.stepper.add(2, constrained(request_of(250, 1)));
  rig.drain();
  // The third step ends the prompt.
  EXPECT_EQ(rig.executor->calls(), " LS LSC LCM LSC LSCC");
}

TEST(Constraints, AreNotAskedAboutTheStepAfterAStopToken) {
  Request request = constrained(request_of(3, 9));
  request.sampling.stop_tokens = {fake_reply(request).tokens.front()};
  Rig rig(kRoomy, 2);
  rig.stepper.add(1, request);
  rig.drain();
  EXPECT_EQ(rig.executor->calls(), " LM LCSC");
  EXPECT_EQ(constraint_of(request).questions(), 1);
  EXPECT_EQ(constraint_of(request).accepted(), request.sampling.stop_tokens);
}

TEST(Constraints, FailOnlyTheirOwnRequestAndSayWhy) {
  for (const int depth : {1, 2}) {
    Rig rig(kRoomy, depth);
    rig.stepper.add(1, constrained(request_of(3, 9), Fault::kRestrictThrows, 2));
    rig.stepper.add(2, constrained(request_of(3, 9), Fault::kAcceptThrows, 8));
    rig.stepper.add(3, constrained(request_of(3, 9), Fault::kAllowsNothing, 0));
    rig.stepper.add(4, constrained(request_of(3, 9)));
    rig.drain();
    EXPECT_EQ(rig.errors[1], "cannot restrict");
    EXPECT_EQ(rig.errors[2], "cannot accept");
    EXPECT_EQ(rig.errors[3], "the reply's constraint allows no token");
    EXPECT_EQ(rig.replies[4], fake_reply(constrained(request_of(3, 9))));
  }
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
    std::map<RequestId, Reply> expected;
    std::map<RequestId, int> questions_when_cancelled;
    for (RequestId id = 1; id <= 25; ++id) {
      Request& request = requests[id];
      request.prompt.resize(between(1, limits.max_model_len));
      for (TokenId& token : request.prompt) token = between(0, kFakeVocabulary - 1);
      request.max_tokens = between(0, limits.max_model_len - static_cast<int>(request.prompt.size()));
      if (between(0, 15) == 0) request.prompt[request.prompt.size() / 2] = kPoison;
      if (between(0, 2) == 0) request.sampling.stop_tokens = {3};
      if (between(0, 3) == 0) request.sampling.prompt_logprobs = 0;
      if (seed % 4 > 0 && between(0, 1) == 0) {
        const auto fault = between(0, 3) == 0 ? static_cast<Fault>(between(1, 3)) : Fault::kNone;
        request.constraint = std::make_shared<FakeConstraint>(kFakeVocabulary, random(), fault, between(0, 20));
      }
      expected[id] = fake_reply(request);
      rig.stepper.add(id, request);
      for (int steps = between(0, 30); steps > 0; --steps) rig.advance();
      if (between(0, 4) == 0) {
        const RequestId cancelled = between(1, static_cast<int>(id));
        rig.stepper.cancel(cancelled);
        expected.erase(cancelled);
        const Request& victim = requests[cancelled];
        if (victim.constraint) questions_when_cancelled.emplace(cancelled, constraint_of(victim).questions());
      }
    }
    for (int steps = 0; !rig.stepper.idle(); ++steps) {
      ASSERT_LT(steps, 100000) << "seed " << seed;
      rig.advance();
    }
    for (const auto& [id, reply] : expected) ASSERT_EQ(rig.replies[id], reply) << "seed " << seed;
    for (const auto& [id, request] : requests) {
      if (!request.constraint) continue;
      const Reply& reply = rig.replies[id];
      const FakeConstraint& constraint = constraint_of(request);
      ASSERT_EQ(request.constraint.use_count(), 1) << "seed " << seed;
      ASSERT_EQ(constraint.accepted(), reply.tokens) << "seed " << seed;
      if (!reply.finish) {
        ASSERT_EQ(constraint.questions(), questions_when_cancelled.at(id)) << "seed " << seed;
      } else {
        const bool asked_in_vain = reply.finish == FinishReason::kError && request.max_tokens > 0;
        ASSERT_LE(constraint.questions(), reply.tokens.size() + (asked_in_vain ? 1 : 0)) << "seed " << seed;
      }
    }
    ASSERT_EQ(rig.stepper.stats().pages_used, 0);
    preemptions += rig.stepper.stats().preemptions;
  }
  EXPECT_GT(preemptions, 100);
}

}  // namespace
}  // namespace dunlin
