#pragma once

#include <string>
#include <vector>

#include "bench/options.h"
#include "bench/prompt_tokenizer.h"

namespace dunlin::bench {

struct Draws {
  std::vector<int> input_lens, output_lens;
  std::vector<int> offsets;  // where in the vocabulary each prompt starts
};

// The same numbers as InferenceX's client draws with NumPy.
Draws draw_lengths(const WorkloadOptions& options, int template_overhead, int vocab_size);

struct Prompt {
  std::string text;
  int input_len = 0;  // by the client's count
  int output_len = 0;
};

std::vector<Prompt> make_prompts(const WorkloadOptions& options, const PromptTokenizer& tokenizer, bool show_progress);

// Seconds from the start at which each request is due: all 0 at an infinite rate. The gaps have a gamma distribution
// whose shape is `burstiness`, so 1 gives a Poisson process.
std::vector<double> arrival_times(int count, double rate, double burstiness, uint32_t seed);

}  // namespace dunlin::bench
