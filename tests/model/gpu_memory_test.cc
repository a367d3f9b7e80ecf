#include "model/gpu_memory.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "model/decoder.h"
#include "model/memory_plan.h"

namespace dunlin {
namespace {

constexpr uint64_t kMiB = uint64_t{1} << 20;
constexpr uint64_t kGiB = uint64_t{1} << 30;

MemoryRequest request_for(uint64_t usable_bytes) {
  const cuda::Module* module = dunlin_cuda_module(cuda::kModuleVersion);
  const Gpu gpu{module, 0, module->devices().at(0)};
  return {.usable_bytes = usable_bytes,
          .max_sequences = 5,
          .max_step_rows = 203,
          .gpu = gpu,
          .gpu_options = {.paths = fast_paths_of(gpu.chip), .largest_graph = 2, .loading_threads = 2}};
}

// As Llama has it: a tied head, no QK norms, and neither sparse attention nor experts.
Checkpoint plain_checkpoint() {
  Checkpoint plain = mini_checkpoint(0);
  plain.config.layers.resize(1);
  plain.config.selection = {};
  plain.config.experts = plain.config.active_experts = 0;
  plain.weights.layers.resize(1);
  plain.weights.layers[0].query_norm = plain.weights.layers[0].key_norm = {};
  plain.weights.head.reset();
  return plain;
}

TEST(GpuMemory, ThePlanIsWhatTheDecoderUses) {
  for (const Checkpoint& model : {mini_checkpoint(0), plain_checkpoint()}) {
    for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) {
      MemoryRequest request = request_for(kGiB);
      request.kv_format = format;
      request.max_model_len = 1000;
      const MemoryPlan plan = plan_memory(model.config, model.weights, request);
      request.gpu_options.reserved_bytes = plan.total_bytes();
      auto backend = request.gpu->module->make_backend(0, plan.backend, request.gpu_options);
      const cuda::DeviceBackend& device = *backend;
      const Decoder decoder(std::move(backend), model.config, model.weights, plan.backend.max_rows,
                            plan.max_step_outputs);
      EXPECT_EQ(device.used_bytes(), plan.total_bytes());
    }
  }
}

TEST(GpuMemory, TheCacheTakesAllThatIsLeftAndHoldsTheLongestContext) {
  const Checkpoint mini = mini_checkpoint(0);
  MemoryRequest request = request_for(kGiB);
  const MemoryPlan plan = plan_memory(mini.config, mini.weights, request);
  EXPECT_LE(plan.total_bytes(), kGiB);
  EXPECT_GT(plan.total_bytes() + plan.backend.cache.page_bytes(), kGiB);
  EXPECT_EQ(plan.max_model_len, plan.backend.max_tokens);

  request.max_model_len = plan.max_model_len + 1;
  EXPECT_THROW(plan_memory(mini.config, mini.weights, request), Error);
}

TEST(GpuMemory, NamesTheSettingThatCannotBeMet) {
  const Checkpoint mini = mini_checkpoint(0);
  EXPECT_THAT([&] { plan_memory(mini.config, mini.weights, request_for(kMiB)); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("raise --gpu-memory-utilization")));
}

TEST(GpuShare, IsOfTheTotalAndLeavesRoomForTheDriver) {
  const auto usable = [](uint64_t free, std::optional<double> utilization, int largest_graph = 0) {
    return usable_gpu_bytes({80 * kGiB, free, utilization, false, 60, largest_graph});
  };
  constexpr uint64_t kAllFree = 80 * kGiB - 500 * kMiB;
  EXPECT_THAT(usable(kAllFree, 0.5), testing::AllOf(testing::Gt(39 * kGiB), testing::Lt(40 * kGiB - 500 * kMiB)));
  EXPECT_EQ(usable(kAllFree, {}), usable(kAllFree, 0.9));
  EXPECT_LT(usable(kAllFree, 1), kAllFree);
  EXPECT_LT(usable(kAllFree, 1, 256), usable(kAllFree, 1, 8));
  EXPECT_EQ(usable(kAllFree, 0.001), 0);

  EXPECT_THAT(usable(30 * kGiB, {}), testing::AllOf(testing::Gt(29 * kGiB), testing::Lt(30 * kGiB)));
  EXPECT_THAT([&] { usable(30 * kGiB, 0.5); }, testing::ThrowsMessage<Error>(testing::HasSubstr("30.00 GiB is free")));
}

}  // namespace
}  // namespace dunlin
