#include "bench/result.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>

#include "base/json.h"

namespace dunlin::bench {
namespace {

struct Latency {
  const char* key;
  const char* title;
  Statistics statistics;
};

constexpr std::array<std::pair<const char*, double Statistics::*>, 6> kStatistics{{
    {"mean", &Statistics::mean},
    {"median", &Statistics::median},
    {"std", &Statistics::deviation},
    {"p90", &Statistics::p90},
    {"p99", &Statistics::p99},
    {"p99.9", &Statistics::p999},
}};

std::vector<Latency> latencies(const Result& result) {
  const Metrics& metrics = result.metrics;
  std::vector<Latency> all = {{"ttft", "Time to first token", metrics.ttft},
                              {"tpot", "Time per output token", metrics.tpot},
                              {"itl", "Time between chunks", metrics.itl},
                              {"e2el", "End to end", metrics.e2el}};
  std::erase_if(all, [&](const Latency& one) { return std::ranges::count(result.options.latencies, one.key) == 0; });
  if (std::isfinite(result.options.request_rate)) all.push_back({"queue", "Queued in the client", metrics.queue});
  return all;
}

double per_second(const Result& result, int64_t count) { return static_cast<double>(count) / result.load.duration; }

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

void add_details(const Result& result, Json& json) {
  for (const Reply& reply : result.load.replies) {
    json["start_times"].push_back(reply.start);
    json["ttfts"].push_back(reply.ok() ? reply.ttft() : 0);
    json["itls"].push_back(reply.gaps());
    json["generated_texts"].push_back(reply.text);
    json["errors"].push_back(reply.error);
  }
}

}  // namespace

std::string result_date(double unix_time) {
  const auto time = static_cast<std::time_t>(unix_time);
  std::tm local{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%d-%H%M%S", localtime_r(&time, &local))};
}

std::string result_json(const Result& result) {
  const auto& [options, prompts, load, metrics] = result;
  Json json;
  json["date"] = result_date(load.start_unix + load.duration);
  json["backend"] = options.backend;
  json["model_id"] = options.model;
  json["tokenizer_id"] = options.tokenizer_id.empty() ? options.model : options.tokenizer_id;
  json["best_of"] = 1;
  json["num_prompts"] = prompts.size();
  json["request_rate"] = std::isfinite(options.request_rate) ? Json(options.request_rate) : Json("inf");
  json["burstiness"] = options.burstiness;
  json["max_concurrency"] = or_null(options.max_concurrency);
  json["duration"] = load.duration;
  json["benchmark_start_time_unix"] = load.start_unix;
  json["benchmark_end_time_unix"] = load.start_unix + load.duration;
  json["completed"] = metrics.completed;
  json["total_input_tokens"] = metrics.input_tokens;
  json["total_output_tokens"] = metrics.output_tokens;
  json["request_throughput"] = per_second(result, metrics.completed);
  json["request_goodput:"] = nullptr;  // the colon is InferenceX's
  json["output_throughput"] = per_second(result, metrics.output_tokens);
  json["total_token_throughput"] = per_second(result, metrics.input_tokens + metrics.output_tokens);
  for (const Prompt& prompt : prompts) json["input_lens"].push_back(prompt.input_len);
  json["output_lens"] = metrics.output_lens;
  for (const Latency& latency : latencies(result)) {
    for (const auto& [name, member] : kStatistics) {
      json[fmt::format("{}_{}_ms", name, latency.key)] = latency.statistics.*member * 1000;
    }
  }
  json["total_cached_tokens"] = or_null(metrics.cached_tokens);
  json["client_cpu_seconds"] = load.cpu_seconds;
  json["warnings"] = metrics.warnings;
  if (options.save_detailed) add_details(result, json);
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string result_summary(const Result& result) {
  const Metrics& metrics = result.metrics;
  std::string text = fmt::format("{} of {} requests succeeded in {:.2f} s\n\n", metrics.completed,
                                 result.prompts.size(), result.load.duration);
  text += fmt::format("{:<22}{:>11}{:>14}\n", "Throughput", "count", "per second");
  const auto add_rate = [&](const char* title, int64_t count) {
    text += fmt::format("{:<22}{:>11}{:>14.2f}\n", title, count, per_second(result, count));
  };
  add_rate("Requests", metrics.completed);
  add_rate("Input tokens", metrics.input_tokens);
  add_rate("Output tokens", metrics.output_tokens);
  add_rate("All tokens", metrics.input_tokens + metrics.output_tokens);

  text += fmt::format("\n{:<22}", "Latency (ms)");
  for (const auto& [name, member] : kStatistics) text += fmt::format(" {:>9}", name);
  for (const Latency& latency : latencies(result)) {
    text += fmt::format("\n{:<22}", latency.title);
    for (const auto& [name, member] : kStatistics) text += fmt::format(" {:>9.2f}", latency.statistics.*member * 1000);
  }
  if (metrics.tpot.median > 0) {
    text += fmt::format("\n\nInteractivity: {:.2f} tokens a second for each user at the median, {:.2f} at p99",
                        1 / metrics.tpot.median, 1 / metrics.tpot.p99);
  }
  return text + "\n";
}

}  // namespace dunlin::bench
