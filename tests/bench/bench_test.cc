#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "bench/metrics.h"

namespace dunlin::bench {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Draws, MatchInferenceX) {
  const std::filesystem::path path = DUNLIN_SOURCE_DIR "/../shared/data/inferencex/fixtures/length-draws.json";
  if (!std::filesystem::exists(path)) GTEST_SKIP() << "needs ../shared";
  const auto cases = nlohmann::json::parse(read_text_file(path));
  ASSERT_FALSE(cases.empty());
  for (const nlohmann::json& expected : cases) {
    const WorkloadOptions options{.num_prompts = expected["num_prompts"],
                                  .input_len = expected["isl"],
                                  .output_len = expected["osl"],
                                  .range_ratio = expected["range_ratio"],
                                  .seed = expected["seed"]};
    const Draws draws = draw_lengths(options, expected["template_overhead"], expected["vocab_size"]);
    EXPECT_EQ(expected["input_lens"], draws.input_lens);
    EXPECT_EQ(expected["output_lens"], draws.output_lens);
    EXPECT_EQ(expected["offsets"], draws.offsets);
  }
}

TEST(Draws, FixedLengthsUseNoRandomNumbers) {
  // numpy.random.seed(0); randint(8, 9, 3); randint(4, 5, 3); randint(0, 1000, 3)
  const Draws draws = draw_lengths({.num_prompts = 3, .input_len = 8, .output_len = 4}, 0, 1000);
  EXPECT_THAT(draws.input_lens, ElementsAre(8, 8, 8));
  EXPECT_THAT(draws.offsets, ElementsAre(684, 559, 629));
}

TEST(Arrivals, HaveTheRateAndBurstiness) {
  for (const double burstiness : {0.25, 1.0, 16.0}) {
    std::vector<double> gaps = arrival_times(40000, 50, burstiness, 1);
    std::adjacent_difference(gaps.begin(), gaps.end(), gaps.begin());
    const Statistics statistics = summarise(gaps);
    EXPECT_NEAR(statistics.mean * 50, 1, 0.05);
    EXPECT_NEAR(statistics.deviation / statistics.mean * std::sqrt(burstiness), 1, 0.05);
  }
}

TEST(Statistics, InterpolateLinearly) {
  const Statistics statistics = summarise({10, 2, 4, 0});
  EXPECT_DOUBLE_EQ(statistics.mean, 4);
  EXPECT_DOUBLE_EQ(statistics.median, 3);
  EXPECT_DOUBLE_EQ(statistics.deviation, std::sqrt(14));
  EXPECT_NEAR(statistics.p90, 8.2, 1e-12);
  EXPECT_NEAR(statistics.p999, 9.982, 1e-12);
  EXPECT_EQ(summarise({7}).p99, 7);
}

TEST(ReplyStream, ReadsTheSameHoweverTheBytesAreCut) {
  const std::string_view body =
      "\xEF\xBB\xBF"
      "data: {\"choices\":[{\"text\":\"\"}],\"usage\":null}\r\n\r\n: ping\n\n\n"
      "data:{\"choices\":[{\"text\":\"caf\xC3\xA9\",\"finish_reason\":\"length\"}]}\n\n"
      "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":5}}\n\ndata: [DONE]";
  for (int trial = 0; trial < 200; ++trial) {
    std::mt19937 random(trial);
    Reply reply;
    ReplyStream stream(reply);
    for (size_t at = 0, size = 0; at < body.size(); at += size) {
      size = 1 + random() % (1 + trial);
      stream.feed(body.substr(at, size), 0);
    }
    stream.finish(0);
    EXPECT_EQ(reply.text, "caf\xC3\xA9");
    EXPECT_EQ(reply.chunk_times.size(), 2);
    EXPECT_EQ(reply.prompt_tokens, 9);
    EXPECT_EQ(reply.completion_tokens, 5);
  }
}

TEST(ReplyStream, TimesReasoningButNotTheRole) {
  Reply reply;
  ReplyStream stream(reply);
  double now = 0;
  for (const char* delta : {R"("role":"assistant","content":"")", R"("reasoning":"a")", R"("reasoning_content":"b")",
                            R"("reasoning":"c","reasoning_content":"c")", R"("content":"d")"}) {
    stream.feed(fmt::format("data: {{\"choices\":[{{\"delta\":{{{}}}}}]}}\n", delta), ++now);
  }
  EXPECT_EQ(reply.text, "abcd");
  EXPECT_THAT(reply.chunk_times, ElementsAre(2, 3, 4, 5));
}

TEST(ReplyStream, RefusesAnEndlessLine) {
  Reply reply;
  EXPECT_THROW(ReplyStream(reply).feed(std::string(17 << 20, 'x'), 0), Error);
}

struct UnusedTokenizer : PromptTokenizer {
  std::vector<TokenId> encode(const std::string&) const override { fail("unused"); }
  std::string decode(const std::vector<TokenId>&) const override { fail("unused"); }
  std::string as_user_message(const std::string&) const override { fail("unused"); }
  int vocab_size() const override { fail("unused"); }
};

TEST(Metrics, FollowTheirDefinitions) {
  const std::vector<Prompt> prompts = {{"", 100, 9}, {"", 50, 1}, {"", 70, 9}, {"", 70, 9}};
  LoadResult load{.replies = {{.due = 0, .start = 1, .chunk_times = {3, 4, 7}, .completion_tokens = 9},
                              {.due = 1, .start = 4, .chunk_times = {8}, .completion_tokens = 1},
                              {.chunk_times = {0.1, 0.2}, .error = "broken"},
                              {.chunk_times = {0.1, 0.2}, .completion_tokens = 2}},
                  .duration = 8};
  const Metrics metrics = measure({prompts, UnusedTokenizer(), true}, load, std::nullopt);
  EXPECT_EQ(metrics.completed, 2);
  EXPECT_EQ(metrics.input_tokens, 150);
  EXPECT_THAT(metrics.output_lens, ElementsAre(9, 1, 0, 0));
  EXPECT_EQ(metrics.ttft.mean, 3);
  EXPECT_EQ(metrics.e2el.mean, 5);
  EXPECT_EQ(metrics.tpot.mean, 0.5);  // by tokens, and not by chunks
  EXPECT_EQ(metrics.itl.mean, 2);
  EXPECT_EQ(metrics.queue.mean, 2);
  EXPECT_THAT(metrics.warnings, ElementsAre(HasSubstr("2 of 4 requests failed. The first: broken")));

  load.cpu_seconds = 7.9;
  EXPECT_THAT(measure({prompts, UnusedTokenizer(), true}, load, std::nullopt).warnings.back(), HasSubstr("client"));
}

}  // namespace
}  // namespace dunlin::bench
