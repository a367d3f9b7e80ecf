#pragma once

#include "bench/options.h"

namespace dunlin::bench {

// Makes random prompts, warms the server up, measures it, prints the summary and saves the result. Throws an Error if
// it cannot start, or afterwards if over 5% of the requests failed.
void run_fixed_length(FixedLengthOptions options);

}  // namespace dunlin::bench
