#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/load.h"
#include "bench/workload.h"

namespace dunlin::bench {

// All 0 without samples.
struct Statistics {
  double mean = 0, median = 0, deviation = 0, p90 = 0, p99 = 0, p999 = 0;
};

// Percentiles interpolate linearly, and the deviation is the population's.
Statistics summarise(std::vector<double> samples);

// Of the successful requests. Times are seconds.
struct Metrics {
  int completed = 0;
  int failed = 0;
  int64_t input_tokens = 0;
  int64_t output_tokens = 0;
  std::optional<int64_t> cached_tokens;  // if the server tells
  std::vector<int> output_lens;          // of every request; 0 for a failure
  Statistics ttft, tpot, itl, e2el;
  Statistics queue;  // from when a request was due until it had a slot
  std::vector<std::string> warnings;
};

struct Workload {
  const std::vector<Prompt>& prompts;
  const PromptTokenizer& tokenizer;  // counts the text of a reply without usage
  bool ignore_eos;
};

// Also marks as failed the replies that stop short without giving a reason. `cache_hits` is the server's own count
// during the load.
Metrics measure(const Workload& workload, LoadResult& load, std::optional<int64_t> cache_hits);

}  // namespace dunlin::bench
