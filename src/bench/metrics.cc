#include "bench/metrics.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace dunlin::bench {
namespace {

constexpr double kNotableCacheShare = 0.01;
constexpr double kBusyClientShare = 0.9;

double percentile(const std::vector<double>& sorted, double percent) {
  const double rank = static_cast<double>(sorted.size() - 1) * percent / 100;
  const auto below = static_cast<size_t>(rank);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], rank - static_cast<double>(below));
}

int count_output(const Workload& workload, const Prompt& prompt, Reply& reply) {
  if (!reply.ok()) return 0;
  if (!reply.completion_tokens) return static_cast<int>(workload.tokenizer.encode(reply.text).size());
  if (reply.has_finish_reason || *reply.completion_tokens >= prompt.output_len) return *reply.completion_tokens;
  reply.error = fmt::format("the stream ended after {} of {} tokens, without a finish_reason", *reply.completion_tokens,
                            prompt.output_len);
  return 0;
}

// Reasons not to trust the figures.
std::vector<std::string> find_warnings(const Workload& workload, const LoadResult& load, const Metrics& metrics) {
  int miscounted = 0, cut_short = 0, without_usage = 0, with_comments = 0;
  int64_t server_input_tokens = 0;
  for (size_t i = 0; i < load.replies.size(); ++i) {
    const Reply& reply = load.replies[i];
    const Prompt& prompt = workload.prompts[i];
    if (!reply.ok()) continue;
    const int input_len = reply.prompt_tokens.value_or(prompt.input_len);
    server_input_tokens += input_len;
    miscounted += input_len != prompt.input_len;
    cut_short += workload.ignore_eos && reply.completion_tokens.value_or(prompt.output_len) < prompt.output_len;
    without_usage += !reply.completion_tokens;
    with_comments += reply.has_comments;
  }

  std::vector<std::string> warnings;
  if (const auto failure = std::ranges::find_if_not(load.replies, &Reply::ok); failure != load.replies.end()) {
    warnings.push_back(
        fmt::format("{} of {} requests failed. The first: {}", metrics.failed, load.replies.size(), failure->error));
  }
  if (miscounted > 0) {
    warnings.push_back(fmt::format(
        "The server counted {} prompt tokens and the client {}; {} requests differ. The server adds special "
        "tokens or a template, or its tokenizer is not --tokenizer. The figures use the client's count.",
        server_input_tokens, metrics.input_tokens, miscounted));
  }
  if (static_cast<double>(metrics.cached_tokens.value_or(0)) >
      kNotableCacheShare * static_cast<double>(metrics.input_tokens)) {
    warnings.push_back(
        fmt::format("{} of {} prompt tokens hit the server's prefix cache, which inflates the figures. Turn the cache "
                    "off, or use a new --seed with --num-warmups 0.",
                    *metrics.cached_tokens, metrics.input_tokens));
  }
  if (cut_short > 0) {
    warnings.push_back(
        fmt::format("{} replies were shorter than asked: the server does not honour ignore_eos, or ran out of context.",
                    cut_short));
  }
  if (without_usage > 0) {
    warnings.push_back(fmt::format("{} replies had no usage, so the client tokenized their text.", without_usage));
  }
  if (with_comments > 0) {
    warnings.push_back(
        fmt::format("{} streams held SSE comments, which InferenceX's client counts as failures.", with_comments));
  }
  if (load.cpu_seconds > kBusyClientShare * load.duration) {
    warnings.emplace_back("The client was busy for nearly the whole run, so it may be the limit and not the server.");
  }
  return warnings;
}

}  // namespace

Statistics summarise(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  const auto count = static_cast<double>(samples.size());
  const double mean = std::accumulate(samples.begin(), samples.end(), 0.0) / count;
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return {.mean = mean,
          .median = percentile(samples, 50),
          .deviation = std::sqrt(squares / count),
          .p90 = percentile(samples, 90),
          .p99 = percentile(samples, 99),
          .p999 = percentile(samples, 99.9)};
}

Metrics measure(const Workload& workload, LoadResult& load, std::optional<int64_t> cache_hits) {
  Metrics metrics;
  std::vector<double> ttft, tpot, itl, e2el, queue;
  for (size_t i = 0; i < load.replies.size(); ++i) {
    Reply& reply = load.replies[i];
    const int output_len = count_output(workload, workload.prompts[i], reply);
    metrics.output_lens.push_back(output_len);
    ++(reply.ok() ? metrics.completed : metrics.failed);
    if (!reply.ok()) continue;
    metrics.input_tokens += workload.prompts[i].input_len;
    metrics.output_tokens += output_len;
    if (reply.cached_tokens) metrics.cached_tokens = metrics.cached_tokens.value_or(0) + *reply.cached_tokens;
    ttft.push_back(reply.ttft());
    e2el.push_back(reply.e2el());
    queue.push_back(reply.start - reply.due);
    if (output_len > 1) tpot.push_back((reply.e2el() - reply.ttft()) / (output_len - 1));
    std::ranges::copy(reply.gaps(), std::back_inserter(itl));
  }
  if (!metrics.cached_tokens) metrics.cached_tokens = cache_hits;
  metrics.ttft = summarise(std::move(ttft));
  metrics.tpot = summarise(std::move(tpot));
  metrics.itl = summarise(std::move(itl));
  metrics.e2el = summarise(std::move(e2el));
  metrics.queue = summarise(std::move(queue));
  metrics.warnings = find_warnings(workload, load, metrics);
  return metrics;
}

}  // namespace dunlin::bench
