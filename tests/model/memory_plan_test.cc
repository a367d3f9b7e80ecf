#include "model/memory_plan.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace dunlin {
namespace {

constexpr uint64_t kGiB = uint64_t{1} << 30;

MemoryPlan plan(const std::function<void(MemoryRequest&)>& change) {
  static const Checkpoint mini = mini_checkpoint(0);
  MemoryRequest request{.usable_bytes = 64 * kGiB, .max_sequences = 4, .max_step_rows = 512};
  change(request);
  return plan_memory(mini.config, mini.weights, request);
}

auto refuses(const std::string& words) { return testing::ThrowsMessage<Error>(testing::HasSubstr(words)); }

TEST(CacheLayout, HasTheRealModelsBytesPerToken) {
  std::vector<CachedLayer> layers(60, {true});
  layers[0] = layers[1] = layers[2] = {false};
  EXPECT_EQ(CacheLayout({64, 4, 128}, layers, CacheFormat::kBf16, CacheFormat::kBf16).page_bytes(),
            128 * (122880 + 14592));
  EXPECT_EQ(CacheLayout({64, 4, 128}, layers, CacheFormat::kFp8, CacheFormat::kBf16).page_bytes(),
            128 * (61440 + 14592));
}

TEST(MemoryPlan, TakesTheLargestContextThatFits) {
  EXPECT_EQ(plan([](auto&) {}).max_model_len, 1 << 20);
  const MemoryPlan tight = plan([](auto& request) { request.usable_bytes = kGiB; });
  EXPECT_LT(tight.max_model_len, 1 << 20);
  EXPECT_EQ(tight.max_model_len, tight.backend.pages * kPageTokens);
  EXPECT_LT(tight.weight_bytes + tight.scratch_bytes + tight.backend.pages * tight.backend.cache.page_bytes(), kGiB);
}

TEST(MemoryPlan, TakesOverHalfOfTheMemoryOnlyForOneContext) {
  const auto cache_share = [](int max_model_len) {
    const MemoryPlan made = plan([&](auto& request) {
      request.usable_bytes = 4 * kGiB;
      request.max_sequences = 256;
      if (max_model_len > 0) request.max_model_len = max_model_len;
    });
    return static_cast<double>(made.backend.pages * made.backend.cache.page_bytes()) /
           static_cast<double>(4 * kGiB - made.weight_bytes - made.scratch_bytes);
  };
  EXPECT_NEAR(cache_share(0), 0.9, 0.01);
  EXPECT_NEAR(cache_share(65536), 0.5, 0.01);
}

TEST(MemoryPlan, GrowsTheDefaultCacheForAContextThatWasAskedFor) {
  const int longer = plan([](auto& request) { request.usable_bytes = kGiB; }).max_model_len * 21 / 20;
  EXPECT_EQ(plan([&](auto& request) { request.usable_bytes = kGiB, request.max_model_len = longer; }).max_model_len,
            longer);
}

TEST(MemoryPlan, KeepsNoMorePagesThanTheSequencesCanUse) {
  EXPECT_EQ(plan([](auto& request) { request.max_model_len = 129; }).backend.pages, 8);
}

TEST(MemoryPlan, ScratchDoesNotGrowWithTheContext) {
  EXPECT_EQ(plan([](auto& request) { request.max_model_len = 128; }).scratch_bytes, plan([](auto&) {}).scratch_bytes);
}

TEST(MemoryPlan, NamesTheSettingThatCannotBeMet) {
  EXPECT_THAT([] { plan([](auto& r) { r.max_model_len = 1 << 21; }); }, refuses("max_position_embeddings"));
  EXPECT_THAT([] { plan([](auto& r) { r.cache_bytes = 1; }); }, refuses("--kv-cache-memory-bytes must be at least"));
  EXPECT_THAT([] { plan([](auto& r) { r.cache_bytes = 65 * kGiB; }); }, refuses("--kv-cache-memory-bytes asks for"));
  EXPECT_THAT([] { plan([](auto& r) { r.cache_bytes = 1 << 22, r.max_model_len = 99999; }); },
              refuses("raise --kv-cache"));
  EXPECT_THAT([] { plan([](auto& r) { r.max_step_rows = 1 << 30; }); }, refuses("--max-num-batched-tokens"));
  EXPECT_THAT([] { plan([](auto& r) { r.usable_bytes = 1000; }); }, refuses("smaller or quantised checkpoint"));
}

}  // namespace
}  // namespace dunlin
