#include "selftest/expert_checks.h"

namespace dunlin::suite {

// The error of one MLP's outputs: that of gate and up, through the activation's slopes; then that of the hidden values
// as operands; then that of the last sum.
std::vector<double> mlp_bounds(const MlpWeights& mlp, const float* in, const GatedActivation& activation,
                               double operand_roundoff) {
  const std::vector<double> gates = mlp.gate.times(in, false);
  const std::vector<double> ups = mlp.up.times(in, false);
  const std::vector<double> gate_sizes = mlp.gate.times(in, true);
  const std::vector<double> up_sizes = mlp.up.times(in, true);
  const double first_sum = 2 * (mlp.gate.view.cols + 2) * kFloat32Roundoff;
  const double last_sum = 2 * (mlp.down.view.cols + 32) * kFloat32Roundoff;
  std::vector<float> errors(gates.size());
  for (size_t i = 0; i < gates.size(); ++i) {
    constexpr double kSteepestSwish = 1.1;
    const double gate = std::min<double>(gates[i], activation.limit);
    const double swish = std::abs(gate) / (1 + std::exp(-activation.alpha * gate));
    const double up = std::min<double>(std::abs(ups[i]), activation.limit) + activation.up_offset;
    errors[i] = static_cast<float>(first_sum * (gate_sizes[i] * kSteepestSwish * up + up_sizes[i] * swish) +
                                   (operand_roundoff + last_sum) * swish * up);
  }
  return mlp.down.times(errors.data(), true);
}

double check_route(const Subject& subject, int rows, int experts, int width) {
  constexpr int kActive = 4;
  const auto run = [&](const MakeBackend& make) {
    Random random(5);
    const auto backend = make(plan_for_rows(rows, width, 0, kActive, experts));
    const auto in = tensor_of(*backend, random.integers(size_t{1} * rows * width, 2), width, Precision::kOperand);
    // The last digit is more than BF16 could hold.
    std::vector<float> gate = random.integers(size_t{1} * experts * width, 600, 0x1p-13F);
    std::vector<float> bias = random.normal(experts, 0.15);
    std::copy_n(gate.begin(), width, gate.end() - width);  // the first and last experts always tie
    bias.back() = bias.front();
    Routing routing{backend->make_indices(rows, kActive), backend->make_tensor(rows, kActive)};
    backend->begin_step(step_of_rows(rows));
    backend->route(*in, {backend->load_router_gate(gate, experts).get(), backend->load_vector(bias).get(), 2}, routing);
    return std::pair(backend->read(*routing.experts), backend->read(*routing.weights));
  };
  const auto actual = run(subject.make);
  const auto expected = run(reference);
  // Two sigmoids of four roundings each, the sum, the quotient and the scale, on either side.
  const auto bound = [&](size_t i) { return 2 * (8 + kActive + 2) * kFloat32Roundoff * expected.second[i]; };
  return std::max(inequality(actual.first, expected.first), worst_error(actual.second, expected.second, bound));
}

// Formats rotate through gate, up and down, and the inputs are large enough that half of them pass a limit of 7.
double check_experts(const Subject& subject, const ExpertsCase& test) {
  const auto format = [&](int turn) { return test.formats[turn % test.formats.size()]; };
  Random random(6);
  std::vector<MlpWeights> mlps;
  mlps.reserve(test.routed + 1);
  for (int i = 0; i <= test.routed; ++i) {
    mlps.push_back({random_weights(random, format(i + 2), test.width, test.hidden),
                    random_weights(random, format(i / 2 + 2), test.width, test.hidden),
                    random_weights(random, format(i), test.hidden, test.width)});
  }
  const std::vector<float> in = rounded_to_bf16(random.normal(size_t{1} * test.rows * test.hidden, 2.5));
  return compare_experts(subject.make, test, mlps, in, random, [&](const MlpWeights& mlp, const float* token) {
    return mlp_bounds(mlp, token, test.activation, subject.operand_roundoff);
  });
}

double compare_experts(const MakeBackend& subject, const ExpertsCase& test, const std::vector<MlpWeights>& mlps,
                       const std::vector<float>& in, Random& random, const MlpBounds& bounds_of) {
  const int active = std::min(test.routed, 2);
  const std::vector<float> weights = random.normal(size_t{1} * test.rows * active, 0.2, 1);
  std::vector<int> chosen;
  std::vector<double> bounds(in.size());
  for (size_t row = 0; std::cmp_less(row, test.rows); ++row) {
    const auto add_bounds = [&](const MlpWeights& mlp, double weight) {
      size_t i = row * test.hidden;
      for (const double bound : bounds_of(mlp, &in[i])) bounds[i++] += weight * bound;
    };
    const int first = active == 0 ? 0 : random.between(0, test.routed - 2);
    for (int rank = 0; rank < active; ++rank) {
      chosen.push_back((first + rank) % (test.routed - 1) + (test.first_is_idle ? 1 : 0));
      add_bounds(mlps[chosen.back()], weights[row * active + rank]);
    }
    if (test.shared) add_bounds(mlps.back(), 1);
  }

  const auto run = [&](const MakeBackend& make) {
    const auto backend = make(plan_for_rows(test.rows, test.hidden, (active + 1) * test.width, active, test.routed));
    const auto load = [&](const MlpWeights& mlp) {
      return Mlp{backend->load_matrix({&mlp.gate.view, 1}), backend->load_matrix({&mlp.up.view, 1}),
                 backend->load_matrix({&mlp.down.view, 1})};
    };
    MlpLayer layer{.always = test.shared ? load(mlps.back()) : Mlp{}, .activation = test.activation};
    for (int i = 0; i < test.routed; ++i) layer.routed.push_back(load(mlps[i]));
    layer.directory = backend->list_experts(layer);
    const Routing routing{backend->make_indices(test.rows, active), backend->make_tensor(test.rows, active)};
    backend->write(*routing.experts, chosen);
    backend->write(*routing.weights, weights);
    const auto out = tensor_of(*backend, in, test.hidden);  // what was there must not show
    backend->begin_step(step_of_rows(test.rows));
    backend->experts(*tensor_of(*backend, in, test.hidden, Precision::kOperand), layer,
                     active == 0 ? nullptr : &routing, *out);
    return backend->read(*out);
  };
  return worst_error(run(subject), run(reference), [&](size_t i) { return bounds[i]; });
}

Checks expert_checks() {
  using std::placeholders::_1;
  constexpr GatedActivation kClamped{1.702, 7, 1};
  return {
      {"route_one_row", std::bind(check_route, _1, 1, 128, 1024)},
      {"route_ragged", std::bind(check_route, _1, 37, 10, 288)},
      {"route_256_experts", std::bind(check_route, _1, 3, 256, 64)},
      {"experts_one_row", std::bind(check_experts, _1, ExpertsCase{1, 7, true, kClamped})},
      {"experts_batch", std::bind(check_experts, _1, ExpertsCase{23, 7, true, kClamped})},
      {"experts_without_shared", std::bind(check_experts, _1, ExpertsCase{5, 4, false, kClamped})},
      {"experts_many_rows", std::bind(check_experts, _1, ExpertsCase{520, 3, true, kClamped, 32, 32})},
      {"experts_of_130", std::bind(check_experts, _1, ExpertsCase{40, 130, true, kClamped, 32, 32})},
      {"experts_several_blocks", std::bind(check_experts, _1, ExpertsCase{45, 4, true, kClamped, 288, 160})},
      {"experts_split_columns", std::bind(check_experts, _1, ExpertsCase{1, 3, false, kClamped, 64, 544})},
      {"experts_dense_silu", std::bind(check_experts, _1, ExpertsCase{7, 0, true, {}, 96, 352})},
  };
}

}  // namespace dunlin::suite
