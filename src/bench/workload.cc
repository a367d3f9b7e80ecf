#include "bench/workload.h"

#include <bit>
#include <cmath>
#include <random>

#include "base/error.h"
#include "io/progress.h"

namespace dunlin::bench {
namespace {

// Decoding and encoding again changes the count, so a prompt is cut or padded up to this often.
constexpr int kFittingRounds = 10;

// NumPy's legacy randint, both ends included. It draws nothing when they are equal.
int draw(std::mt19937& random, int low, int high) {
  const auto range = static_cast<uint32_t>(high - low);
  if (range == 0) return low;
  const uint32_t mask = ~uint32_t{0} >> std::countl_zero(range);
  while (true) {
    const uint32_t value = random() & mask;
    if (value <= range) return low + static_cast<int>(value);
  }
}

Prompt fit_prompt(const PromptTokenizer& tokenizer, int first_id, int length, std::mt19937& random) {
  const int vocab_size = tokenizer.vocab_size();
  std::vector<TokenId> ids(length);
  for (int j = 0; j < length; ++j) ids[j] = (first_id + j) % vocab_size;
  for (int round = 0;; ++round) {
    std::string text = tokenizer.decode(ids);
    ids = tokenizer.encode(text);
    if (std::ssize(ids) == length || round == kFittingRounds) return {std::move(text), static_cast<int>(ids.size())};
    while (std::ssize(ids) < length) ids.push_back(draw(random, 0, vocab_size - 1));
    ids.resize(length);
  }
}

}  // namespace

Draws draw_lengths(const WorkloadOptions& options, int template_overhead, int vocab_size) {
  const int input_len = options.input_len - template_overhead;
  if (input_len < 1) fail("--random-input-len must be above the chat template's {} tokens", template_overhead);
  std::mt19937 random(options.seed);
  const auto draw_all = [&](int low, int high) {
    std::vector<int> values(options.num_prompts);
    for (int& value : values) value = draw(random, low, high);
    return values;
  };
  const auto shortest = [&](int length) { return std::max(1, static_cast<int>(length * options.range_ratio)); };
  return {.input_lens = draw_all(shortest(input_len), input_len),
          .output_lens = draw_all(shortest(options.output_len), options.output_len),
          .offsets = draw_all(0, vocab_size - 1)};
}

std::vector<Prompt> make_prompts(const WorkloadOptions& options, const PromptTokenizer& tokenizer, bool show_progress) {
  const auto count = [&](const std::string& text) { return static_cast<int>(tokenizer.encode(text).size()); };
  const int overhead = options.use_chat_template ? count(tokenizer.as_user_message("a")) - 1 : 0;
  const Draws draws = draw_lengths(options, overhead, tokenizer.vocab_size());
  std::mt19937 padding(~options.seed);
  Progress progress("Making prompts", Progress::Unit::kRequests, 0, options.num_prompts, show_progress);
  std::vector<Prompt> prompts;
  for (int i = 0; i < options.num_prompts; ++i) {
    Prompt prompt = fit_prompt(tokenizer, draws.offsets[i] + i, draws.input_lens[i], padding);
    if (options.use_chat_template) {
      prompt.text = tokenizer.as_user_message(prompt.text);
      prompt.input_len = count(prompt.text);
    }
    prompt.output_len = draws.output_lens[i];
    prompts.push_back(std::move(prompt));
    progress.advance(1);
  }
  return prompts;
}

std::vector<double> arrival_times(int count, double rate, double burstiness, uint32_t seed) {
  std::vector<double> times(count);
  if (std::isinf(rate)) return times;
  std::mt19937 random(seed);
  std::gamma_distribution<double> gap(burstiness, 1 / (rate * burstiness));
  for (int i = 1; i < count; ++i) times[i] = times[i - 1] + gap(random);
  return times;
}

}  // namespace dunlin::bench
