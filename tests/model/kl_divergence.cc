// kl_divergence MODEL_FOLDER TOKENS_JSON_FILE
// Prints the mean KL divergence of the cpu device from `reference`, over the whole vocabulary at each position.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/host/machine.h"
#include "backend/reference/reference_backend.h"
#include "base/files.h"
#include "base/json.h"
#include "base/numbers.h"
#include "checkpoint/checkpoint.h"
#include "model/decoder.h"
#include "model/memory_plan.h"

namespace dunlin {
namespace {

constexpr int kChunk = 128;

Decoder load(const Checkpoint& checkpoint, decltype(make_cpu_backend) make, CacheFormat cache, int length) {
  const MemoryPlan plan = plan_memory(checkpoint.config, checkpoint.weights,
                                      {host::usable_memory_bytes(), cache, cache, 1, kChunk, length});
  return {make(plan.backend, host::usable_cores()), checkpoint.config, checkpoint.weights, kChunk, kChunk};
}

double log_sum_exp(std::span<const float> logits) {
  const double maximum = *std::ranges::max_element(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - maximum);
  return maximum + std::log(sum);
}

double divergence(std::span<const float> truth, std::span<const float> other) {
  const double truth_total = log_sum_exp(truth);
  const double other_total = log_sum_exp(other);
  double sum = 0;
  for (size_t i = 0; i < truth.size(); ++i) {
    sum += std::exp(truth[i] - truth_total) * ((truth[i] - truth_total) - (other[i] - other_total));
  }
  return sum;
}

double mean_divergence(const Checkpoint& checkpoint, const std::vector<TokenId>& tokens) {
  const int length = static_cast<int>(tokens.size());
  const size_t vocabulary = checkpoint.config.vocab_size;
  Decoder reference = load(checkpoint, make_reference_backend, CacheFormat::kFloat32, length);
  Decoder cpu = load(checkpoint, make_cpu_backend, CacheFormat::kBf16, length);
  Step step{.starts = {{0, tokens, length}}};
  for (int page = 0; page < divide_up(length, kPageTokens); ++page) step.grants.push_back({0, page});

  double sum = 0;
  for (int first = 0; first < length; first += kChunk, step = {}) {
    const int rows = std::min(kChunk, length - first);
    step.segments = {{0, rows, rows}};
    const std::vector<float> truth = reference.backend().read(reference.forward(step));
    const std::vector<float> other = cpu.backend().read(cpu.forward(step));
    for (size_t i = 0; i < truth.size(); i += vocabulary)
      sum += divergence({&truth[i], vocabulary}, {&other[i], vocabulary});
  }
  return sum / length;
}

}  // namespace
}  // namespace dunlin

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: kl_divergence MODEL_FOLDER TOKENS_JSON_FILE");
  const std::vector<dunlin::TokenId> tokens = nlohmann::json::parse(dunlin::read_text_file(argv[2]));
  fmt::print("{}\n", dunlin::mean_divergence(dunlin::open_checkpoint(argv[1]), tokens));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
