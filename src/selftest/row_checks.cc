#include "selftest/row_checks.h"

#include <numeric>

#include "base/numbers.h"
#include "selftest/random_weights.h"

namespace dunlin::suite {

namespace {

constexpr int kTableRows = 50;

std::vector<float> rows_of(const Weights& table, const std::vector<TokenId>& tokens) {
  const size_t cols = table.view.cols;
  std::vector<float> rows;
  for (const size_t token : tokens) std::copy_n(&table.values[token * cols], cols, std::back_inserter(rows));
  return rows;
}

BackendPlan plan_for_table(int rows, int slots) {
  BackendPlan plan = plan_for_rows(rows, 32);
  plan.slots = slots;
  plan.vocabulary = kTableRows;
  return plan;
}

// No step is finished, so the host never learns a sampled token. Slot 0 then goes to another sequence.
double check_sampled_tokens_are_embedded(const Subject& subject) {
  Random random(12);
  const Weights weights = random_weights(random, WeightFormat::kBf16, kTableRows, 32);
  const auto backend = subject.make(plan_for_table(8, 4));
  const auto table = backend->load_table(weights.view);
  const auto out = backend->make_tensor(8, 32);
  const auto logits = backend->make_tensor(8, kTableRows);
  std::vector<float> embedded;
  const auto run = [&](const Step& step, const std::vector<TokenId>& sampled) {
    backend->begin_step(step);
    backend->embed(*table, *out);
    std::ranges::copy(backend->read(*out), std::back_inserter(embedded));
    backend->keep_output_rows({});
    std::vector<float> values(sampled.size() * kTableRows);
    for (size_t row = 0; row < sampled.size(); ++row) values[row * kTableRows + sampled[row]] = 100;
    backend->write(*logits, values);
    backend->sample(*logits);
  };
  run({{{0, {1, 2}, 2}, {1, {3}, 1}, {3, {4, 5}, 2}}, {{0, 0}, {1, 0}, {3, 0}}, {{0, 2, 1}, {1, 1, 1}, {3, 1, 0}}},
      {10, 11});
  run({.segments = {{1, 1, 1}, {0, 1, 1}, {3, 1, 1}}}, {12, 13, 14});
  run({{{0, {6, 7}, 2}}, {{0, 0}}, {{3, 1, 1}, {0, 2, 1}}}, {15, 16});
  run({.segments = {{0, 1, 1}, {1, 1, 1}, {3, 1, 1}}}, {0, 0, 0});
  return inequality(embedded, rows_of(weights, {1, 2, 3, 4, 11, 10, 5, 14, 6, 7, 16, 12, 15}));
}

// A back end may split so deep a product, and leave the parts for the norm to add. The sums are exact.
double check_product_joins_residual(const Subject& subject) {
  constexpr int kRows = 3;
  constexpr int kDepth = 8192;
  constexpr int kWidth = 64;
  const auto run = [&](const MakeBackend& make) {
    Random random(13);
    std::vector<uint16_t> codes(size_t{kWidth} * kDepth);
    std::ranges::transform(random.integers(codes.size(), 3), codes.begin(), float_to_bf16);
    const MatrixView view{WeightFormat::kBf16, kWidth, kDepth, reinterpret_cast<const uint8_t*>(codes.data())};
    const auto backend = make(plan_for_rows(kRows, kDepth));
    const auto in = tensor_of(*backend, random.integers(size_t{kRows} * kDepth, 3), kDepth, Precision::kOperand);
    const auto residual = tensor_of(*backend, random.integers(size_t{kRows} * kWidth, 100), kWidth);
    const auto branch = backend->make_tensor(kRows, kWidth);
    backend->begin_step(step_of_rows(kRows));
    backend->linear(*in, *backend->load_matrix({&view, 1}), *branch);
    backend->add_norm(*residual, branch.get(), *backend->load_vector(std::vector<float>(kWidth, 1)), 1e-6,
                      *backend->make_tensor(kRows, kWidth, Precision::kOperand));
    return backend->read(*residual);
  };
  return inequality(run(subject.make), run(reference));
}

}  // namespace

double check_embed_and_keep(const Subject& subject) {
  constexpr int kRows = 30;
  constexpr int kWidth = 1056;
  Random random(3);
  std::vector<TokenId> scored(20);
  std::iota(scored.begin(), scored.end(), kTableRows - 20);
  std::vector<TokenId> kept{0, 9};
  kept.insert(kept.end(), scored.begin() + 2, scored.end());
  double worst = 0;
  for (const WeightFormat format : kFormats) {
    const Weights table = random_weights(random, format, kTableRows, kWidth);
    const auto backend = subject.make(plan_for_table(kRows, 4));
    const auto out = backend->make_tensor(kRows, kWidth);
    backend->begin_step({{{0, {7, 8, 9}, 3}, {1, {1, 2}, 2}, {2, scored, 20, 1}, {3, {0}, 1}},
                         {{0, 0}, {1, 0}, {2, 0}, {3, 0}},
                         {{3, 1, 1}, {0, 3, 1}, {1, 2, 0}, {2, 19, 18}}});
    backend->embed(*backend->load_table(table.view), *out);
    backend->keep_output_rows({out.get()});
    worst = std::max(worst, inequality(backend->read(*out), rows_of(table, kept)));
  }
  return worst;
}

double check_add_norm(const Subject& subject, int width) {
  constexpr int kRows = 19;
  const auto run = [&](const MakeBackend& make) {
    Random random(4);
    const auto backend = make(plan_for_rows(kRows, width));
    // Small enough for epsilon to matter.
    const auto residual = tensor_of(*backend, random.normal(size_t{kRows} * width, 0.002), width);
    const auto delta = tensor_of(*backend, random.normal(size_t{kRows} * width, 0.002), width);
    const auto weight = backend->load_vector(random.normal(width, 0.3, 1));
    const auto out = backend->make_tensor(kRows, width, Precision::kOperand);
    backend->begin_step(step_of_rows(kRows));
    backend->add_norm(*residual, delta.get(), *weight, 1e-6, *out);
    std::vector<float> all = backend->read(*out);
    backend->add_norm(*residual, nullptr, *weight, 1e-5, *out);
    for (const Tensor* more : {out.get(), residual.get()})
      std::ranges::copy(backend->read(*more), std::back_inserter(all));
    return all;
  };
  const std::vector<float> expected = run(reference);
  const double arithmetic = (width + 10) * kFloat32Roundoff;
  return worst_error(run(subject.make), expected, [&](size_t i) {
    const bool is_operand = i < size_t{2} * kRows * width;
    return (arithmetic + (is_operand ? subject.operand_roundoff * (1 + arithmetic) : 0)) * std::abs(expected[i]);
  });
}

Checks row_checks() {
  using std::placeholders::_1;
  return {
      {"embed_and_keep_output_rows", check_embed_and_keep},
      {"embed_sampled_tokens", check_sampled_tokens_are_embedded},
      {"add_norm_of_a_product", check_product_joins_residual},
      {"add_norm_wide", std::bind(check_add_norm, _1, 7200)},
      {"add_norm_narrow", std::bind(check_add_norm, _1, 96)},
      {"add_norm_real_width", std::bind(check_add_norm, _1, 6144)},
  };
}

}  // namespace dunlin::suite
