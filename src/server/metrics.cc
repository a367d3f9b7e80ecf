#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/layer_math.h"

namespace dunlin {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;

struct Metrics::Series {
  Labels labels;
  int pages;
  prometheus::Registry registry{prometheus::Registry::InsertBehavior::Merge};
  std::mutex scrape_mutex;

  template <class Builder>
  auto& family(Builder builder, const std::string& name, const std::string& help) {
    return builder.Name("vllm:" + name).Help(help).Labels(labels).Register(registry);
  }
  Gauge& gauge(const std::string& name, const std::string& help, const Labels& more = {}) {
    return family(prometheus::BuildGauge(), name, help).Add(more);
  }
  Counter& counter(const std::string& name, const std::string& help, const Labels& more = {}) {
    return family(prometheus::BuildCounter(), name + "_total", help).Add(more);
  }
  Counter& ended(const std::string& reason) {
    return counter("request_success", "Choices that have ended.", {{"finished_reason", reason}});
  }
  Histogram& seconds(const std::string& name, const std::string& help) {
    Histogram::BucketBoundaries bounds{0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
                                       1,     2.5,    5,     7.5,  10,   20,   40,   80,   160, 640,  2560};
    return family(prometheus::BuildHistogram(), name + "_seconds", help).Add({}, std::move(bounds));
  }

  Gauge& running = gauge("num_requests_running", "Sequences in the running batch.");
  Gauge& waiting = gauge("num_requests_waiting", "Sequences waiting for a place in the batch.");
  Gauge& cache_usage = gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.");
  Counter& preemptions = counter("num_preemptions", "Sequences put back to wait because pages ran out.");
  Counter& prompt_tokens = counter("prompt_tokens", "Prompt tokens processed.");
  Counter& generation_tokens = counter("generation_tokens", "Tokens generated.");
  std::array<Counter*, 3> finished{&ended("stop"), &ended("length"), &ended("error")};  // by FinishReason
  Counter& aborted = ended("abort");
  Histogram& first_token = seconds("time_to_first_token", "From a request's arrival to its first token.");
  Histogram& pauses = seconds("inter_token_latency", "Between two steps of a choice.");
  Histogram& latency = seconds("e2e_request_latency", "From a request's arrival to its last token.");
};

Metrics::Metrics(const std::string& model_name, const EngineLimits& limits)
    : series_(new Series{.labels = {{"engine", "0"}, {"model_name", model_name}}, .pages = limits.pages}) {
  const Labels shape{{"block_size", std::to_string(kPageTokens)}, {"num_gpu_blocks", std::to_string(limits.pages)}};
  series_->gauge("cache_config_info", "The size of the KV cache, in its labels.", shape).Set(1);
}

Metrics::~Metrics() = default;

void Metrics::count_first_token(size_t prompt_tokens, double seconds_since_arrival) {
  series_->prompt_tokens.Increment(static_cast<double>(prompt_tokens));
  series_->first_token.Observe(seconds_since_arrival);
}

void Metrics::count_pause(double seconds) { series_->pauses.Observe(seconds); }

void Metrics::count_generated(size_t tokens) { series_->generation_tokens.Increment(static_cast<double>(tokens)); }

void Metrics::count_end(std::optional<FinishReason> reason, double seconds_since_arrival) {
  if (!reason) return series_->aborted.Increment();
  series_->finished.at(static_cast<size_t>(*reason))->Increment();
  series_->latency.Observe(seconds_since_arrival);
}

std::string Metrics::exposition(const EngineStats& stats) {
  const std::lock_guard lock(series_->scrape_mutex);
  series_->running.Set(stats.running);
  series_->waiting.Set(stats.waiting);
  series_->cache_usage.Set(static_cast<double>(stats.pages_used) / std::max(series_->pages, 1));
  series_->preemptions.Increment(static_cast<double>(stats.preemptions) - series_->preemptions.Value());
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

}  // namespace dunlin
