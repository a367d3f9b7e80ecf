#include "selftest/row_checks.h"

#include "selftest/random_weights.h"

namespace dunlin::suite {

double check_embed_and_keep(const Subject& subject) {
  Random random(3);
  const Weights table = random_weights(random, WeightFormat::kBf16, 50, 96);
  BackendPlan plan = plan_for_rows(8, 96);
  plan.slots = 3;
  plan.vocabulary = 50;
  const auto backend = subject.make(plan);
  const auto out = backend->make_tensor(8, 96);
  backend->begin_step({{{0, {7, 8, 9}, 3}, {1, {1, 2}, 2}, {2, {5, 6, 49, 0}, 4, 1}},
                       {{0, 0}, {1, 0}, {2, 0}},
                       {{0, 3, 1}, {1, 2, 0}, {2, 3, 2}}});
  backend->embed(*backend->load_table(table.view), *out);
  backend->keep_output_rows({out.get()});
  std::vector<float> expected;
  for (const size_t token : {9, 49, 0}) std::copy_n(&table.values[token * 96], 96, std::back_inserter(expected));
  return inequality(backend->read(*out), expected);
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
      {"add_norm_narrow", std::bind(check_add_norm, _1, 96)},
      {"add_norm_real_width", std::bind(check_add_norm, _1, 6144)},
  };
}

}  // namespace dunlin::suite
