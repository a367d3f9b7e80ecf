#include <gtest/gtest.h>

#include "backend/cuda/emulator/machine.h"
#include "backend/cuda/module.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "engine/executor.h"
#include "engine/fake_constraint.h"
#include "engine/scheduler.h"
#include "engine/stepper.h"
#include "model/memory_plan.h"

namespace dunlin::cuda {
namespace {

constexpr int kSlots = 4;
constexpr int kStepRows = 150;
constexpr int kPages = 3;

// One dense layer and one sparse.
Checkpoint small_model() {
  Checkpoint checkpoint = mini_checkpoint(0);
  checkpoint.config.layers.resize(2);
  checkpoint.weights.layers.resize(2);
  return checkpoint;
}

Decoder load(const Checkpoint& checkpoint, int largest_graph) {
  emulator::emulate(emulator::machine_from_environment());
  const Module* module = dunlin_cuda_module(kModuleVersion);
  MemoryRequest request{uint64_t{1} << 32, CacheFormat::kFp8,   CacheFormat::kBf16, kSlots,
                        kStepRows,         kPages * kPageTokens};
  request.gpu = {.module = module, .chip = module->devices().front()};
  request.gpu_options = {.largest_graph = largest_graph, .loading_threads = 3};
  const MemoryPlan plan = plan_memory(checkpoint.config, checkpoint.weights, request);
  request.gpu_options.reserved_bytes = plan.total_bytes();
  return {module->make_backend(0, plan.backend, request.gpu_options), checkpoint.config, checkpoint.weights, kStepRows,
          plan.max_step_outputs};
}

std::vector<std::pair<TokenId, float>> scores_of(const StepResult& result) {
  std::vector<std::pair<TokenId, float>> scores;
  for (const RowOutput& output : result) {
    EXPECT_TRUE(output.finite);
    scores.emplace_back(output.token.token, output.token.logprob);
  }
  return scores;
}

TEST(Module, ServesOnlyAProgramOfItsOwnVersion) { EXPECT_EQ(dunlin_cuda_module(kModuleVersion + 1), nullptr); }

TEST(Loading, ReportsAFailureOnAnyThread) {
  Checkpoint checkpoint = small_model();
  checkpoint.weights.layers.back().output.read = []() -> LoadedMatrix { fail("unreadable"); };
  EXPECT_THROW(load(checkpoint, 0), Error);
}

// Slots and pages change hands while the steps that used them are still queued.
TEST(Steps, OverlappedGraphsEqualEagerStepsOneAtATime) {
  const Checkpoint checkpoint = small_model();
  DecoderExecutor overlapped(load(checkpoint, kSlots));
  ASSERT_EQ(overlapped.depth(), 2);
  Scheduler scheduler({checkpoint.config.vocab_size, kPages * kPageTokens, kSlots, kStepRows, kSlots, kPages});
  for (RequestId id = 0; const int length : {5, 6, 126, 7}) {
    const SamplingParams sampling{.top_p = 0.9, .frequency_penalty = 0.5, .seed = 7, .logprobs = 0};
    scheduler.add(++id, {std::vector<TokenId>(length, length), sampling, 6});
  }
  std::vector<Step> steps;
  std::vector<StepResult> results;
  while (!scheduler.idle()) {
    const std::optional<Step> step = scheduler.plan();
    if (step) {
      overlapped.launch(steps.emplace_back(*step));
      overlapped.sample({});
    }
    if (scheduler.steps_in_flight() == 2 || !step) scheduler.complete(results.emplace_back(overlapped.collect()));
    if (results.size() == 4) scheduler.cancel(1);
  }
  EXPECT_GT(scheduler.stats().preemptions, 0);

  DecoderExecutor plain(load(checkpoint, 0));
  for (size_t i = 0; i < steps.size(); ++i) {
    plain.launch(steps[i]);
    plain.sample({});
    EXPECT_EQ(scores_of(plain.collect()), scores_of(results.at(i))) << "step " << i;
  }
}

// A step is collected between the next one's forward pass and its sampling. The constraints fail on a masked token.
TEST(Steps, OverlappedGraphsKeepToTheirMasks) {
  const Checkpoint checkpoint = small_model();
  const int vocabulary = checkpoint.config.vocab_size;
  Stepper stepper(std::make_unique<DecoderExecutor>(load(checkpoint, kSlots)),
                  {vocabulary, kPages * kPageTokens, kSlots, kStepRows, kSlots, kPages});
  const auto brief = std::make_shared<FakeConstraint>(vocabulary, 1);
  const auto longer = std::make_shared<FakeConstraint>(vocabulary, 2);
  stepper.add(1, {{1, 2}, {}, 2, brief});
  stepper.add(2, {{3}, {}, 5});
  stepper.add(3, {{4, 5}, {.prompt_logprobs = 0}, 4, longer});
  while (!stepper.idle()) {
    for (const auto& [id, update] : stepper.run(stepper.plan())) EXPECT_EQ(update.error, "");
  }
  EXPECT_EQ(brief->accepted().size(), 2);
  EXPECT_EQ(longer->accepted().size(), 4);
}

}  // namespace
}  // namespace dunlin::cuda
