#pragma once

#include <functional>
#include <string>
#include <vector>

#include "bench/reply_stream.h"

namespace dunlin::bench {

struct Load {
  std::string label;  // for the progress line
  std::string url;
  std::string api_key;
  std::vector<double> arrival_times;        // one for each request, in order
  std::function<std::string(size_t)> body;  // of a request, by its number
  int max_concurrency = 1;
  double request_timeout = 0;  // seconds
  bool show_progress = true;
};

struct LoadResult {
  std::vector<Reply> replies;
  double start_unix = 0;
  double duration = 0;     // from the first launch to the last completion
  double cpu_seconds = 0;  // that the client used
};

// Streams the requests from one event loop, each on a new connection, as soon as it is due and has a slot.
LoadResult run_load(const Load& load);

}  // namespace dunlin::bench
