#pragma once

#include <string>
#include <vector>

#include "bench/metrics.h"
#include "bench/options.h"

namespace dunlin::bench {

struct Result {
  const FixedLengthOptions& options;
  const std::vector<Prompt>& prompts;
  const LoadResult& load;
  const Metrics& metrics;
};

// "20260801-120000", in local time.
std::string result_date(double unix_time);

// InferenceX's raw result file.
std::string result_json(const Result& result);

// The table for a terminal.
std::string result_summary(const Result& result);

}  // namespace dunlin::bench
