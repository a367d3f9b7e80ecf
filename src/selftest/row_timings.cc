#include <fmt/format.h>

#include "selftest/timing.h"

namespace dunlin::suite {
namespace {

// A small step's activations are in the cache in a real pass too, so there is one set of them.
Timing time_add_norm(const Rig& rig, int rows) {
  const auto backend = rig.make(timed_rows_plan(rig, m3::kHidden));
  const auto residual = noise(*backend, rows, m3::kHidden, Precision::kFloat32);
  const auto delta = noise(*backend, rows, m3::kHidden, Precision::kFloat32, 0.1);
  const auto out = backend->make_tensor(rows, m3::kHidden, Precision::kOperand);
  const auto weight = backend->load_vector(Random(16).normal(m3::kHidden));
  backend->begin_step(timed_step(rows));
  constexpr double kBytesPerValue = 3 * sizeof(float) + sizeof(uint16_t);
  return {rig.seconds(*backend, 1, [&](int) { backend->add_norm(*residual, delta.get(), *weight, 1e-6, *out); }),
          kBytesPerValue * rows * m3::kHidden};
}

// Sampling is never part of a graph, so this includes its launches.
Timing time_sampling(const Rig& rig, int rows, const SamplingParams& sampling, bool masked) {
  constexpr int kTries = 4;
  BackendPlan plan = timed_rows_plan(rig, m3::kHidden);
  plan.vocabulary = m3::kVocabulary;
  const auto backend = rig.make(plan);
  Step step = timed_step(rows);
  for (SlotStart& start : step.starts) start.sampling = sampling;
  const std::vector<uint32_t> most_tokens(RowMask::words_for(m3::kVocabulary), ~1U);
  std::vector<RowMask> masks;
  for (int row = 0; masked && row < rows; ++row) masks.push_back({row, most_tokens});
  double least = INFINITY;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    backend->begin_step(step);
    const auto logits = noise(*backend, rows, m3::kVocabulary, Precision::kFloat32, 3);
    least = std::min(least, rig.seconds_once(*backend, [&] { backend->sample(*logits, masks); }));
    backend->finish_step();
  }
  return {least, 4.0 * rows * m3::kVocabulary};
}

}  // namespace

void add_row_timings(const Rig& rig, Timings& timings) {
  for (const int rows : timed_row_counts(rig)) {
    timings.emplace_back(fmt::format("add_norm_{}_rows", rows), std::bind(time_add_norm, rig, rows));
  }
  const std::map<std::string, SamplingParams> samplings{
      {"greedy", {.temperature = 0}}, {"top_p", {.top_p = 0.95}}, {"top_p_top_k", {.top_p = 0.95, .top_k = 40}}};
  for (const auto& [name, sampling] : samplings) {
    for (const int rows : {1, kLargestTimedBatch}) {
      timings.emplace_back(fmt::format("sample_{}_{}_rows", name, rows),
                           std::bind(time_sampling, rig, rows, sampling, false));
      timings.emplace_back(fmt::format("sample_{}_masked_{}_rows", name, rows),
                           std::bind(time_sampling, rig, rows, sampling, true));
    }
  }
}

}  // namespace dunlin::suite
