#include <fmt/format.h>

#include <numeric>

#include "backend/suite.h"
#include "base/numbers.h"

namespace dunlin::suite {
namespace {

constexpr std::array kFormats{WeightFormat::kBf16, WeightFormat::kMxfp8, WeightFormat::kNvfp4};

struct Weights {
  Weights(WeightFormat format, int rows, int cols)
      : codes(rows * code_bytes_per_row(format, cols)),
        scales(rows * scale_bytes_per_row(format, cols)),
        view{format, rows, cols, codes.data(), scales.data()} {}

  // For each output, the sum of weight * input, or of their magnitudes.
  std::vector<double> times(const float* in, bool magnitudes) const {
    std::vector<double> sums(view.rows);
    const float* weight = values.data();
    for (double& sum : sums) {
      for (int k = 0; k < view.cols; ++k, ++weight) sum += magnitudes ? std::abs(*weight * in[k]) : *weight * in[k];
    }
    return sums;
  }

  std::vector<uint8_t> codes, scales;
  MatrixView view;
  std::vector<float> values;
};

// Of about 0.25 in size, with scales that differ from block to block.
Weights random_weights(Random& random, WeightFormat format, int rows, int cols) {
  Weights weights(format, rows, cols);
  for (size_t i = 0; i < weights.codes.size(); ++i) {
    uint8_t& code = weights.codes[i];
    code = random.between(0, 255);
    if (format == WeightFormat::kBf16 && i % 2 == 1) code = (code & 0x80) | random.between(0x3D, 0x3E);
    if (format == WeightFormat::kMxfp8 && (code & 0x7F) == 0x7F) code = 0;
  }
  for (uint8_t& scale : weights.scales) {
    scale = format == WeightFormat::kMxfp8 ? random.between(117, 119) : random.between(0x30, 0x40);
  }
  if (format == WeightFormat::kNvfp4) weights.view.global_scale = 0.001F * static_cast<float>(random.between(50, 120));
  weights.values.resize(size_t{1} * rows * cols);
  for (int row = 0; row < rows; ++row) {
    weights.view.decode_row(row, std::span(weights.values).subspan(size_t{1} * row * cols));
  }
  return weights;
}

std::vector<float> rounded_to_bf16(std::vector<float> values) {
  for (float& value : values) value = bf16_to_float(float_to_bf16(value));
  return values;
}

std::vector<float> run_linear(const MakeBackend& make, const std::vector<MatrixView>& parts,
                              const std::vector<float>& in) {
  const int depth = parts[0].cols;
  const int rows = static_cast<int>(in.size()) / depth;
  int outputs = 0;
  for (const MatrixView& part : parts) outputs += part.rows;
  const auto backend = make(plan_for_rows(rows, depth));
  const auto out = backend->make_tensor(rows, outputs);
  backend->begin_step(step_of_rows(rows));
  backend->linear(*tensor_of(*backend, in, depth), *backend->load_matrix(parts), *out);
  return backend->read(*out);
}

// A sum of n terms is off by at most n roundings of the sum of their magnitudes, on either side of the comparison.
double check_linear(const Subject& subject, const std::vector<WeightFormat>& formats, int outputs, int depth,
                    const std::vector<int>& row_counts, bool exact_inputs) {
  Random random(1);
  std::vector<Weights> parts;
  std::vector<MatrixView> views;
  views.reserve(formats.size());
  for (const WeightFormat format : formats) {
    views.push_back(parts.emplace_back(random_weights(random, format, outputs, depth)).view);
  }
  const double roundoff = 2 * (depth + 2) * kFloat32Roundoff + (exact_inputs ? 0 : subject.operand_roundoff);
  double worst = 0;
  for (const size_t rows : row_counts) {
    std::vector<float> in = random.normal(rows * depth);
    if (exact_inputs) in = rounded_to_bf16(in);
    std::vector<double> sizes;
    for (size_t row = 0; row < rows; ++row) {
      for (const Weights& part : parts)
        std::ranges::copy(part.times(&in[row * depth], true), std::back_inserter(sizes));
    }
    worst = std::max(worst, worst_error(run_linear(subject.make, views, in), run_linear(reference, views, in),
                                        [&](size_t i) { return roundoff * sizes[i]; }));
  }
  return worst;
}

// The identity matrix reads each weight back, and every code under every scale must be exact. MXFP8 scales below 2^-117
// may count as zero.
double check_every_code(const Subject& subject, WeightFormat format) {
  constexpr int kDepth = 256;
  const bool mxfp8 = format == WeightFormat::kMxfp8;
  Weights weights(format, 256, kDepth);
  for (size_t i = 0; i < weights.codes.size(); ++i) {
    const uint8_t code = i + i / kDepth;
    weights.codes[i] = mxfp8 && (code & 0x7F) == 0x7F ? 0 : code;
  }
  for (size_t i = 0; i < weights.scales.size(); ++i) {
    const uint8_t scale = i / scale_bytes_per_row(format, kDepth);
    weights.scales[i] = mxfp8 ? std::clamp<uint8_t>(scale, 10, 246) : (scale & 0x7F) == 0x7F ? 0 : scale;
  }
  std::vector<float> identity(size_t{kDepth} * kDepth);
  for (size_t i = 0; i < kDepth; ++i) identity[i * (kDepth + 1)] = 1;
  return inequality(run_linear(subject.make, {weights.view}, identity),
                    run_linear(reference, {weights.view}, identity));
}

double check_nan_weights(const Subject& subject) {
  Random random(2);
  for (const WeightFormat format : kFormats) {
    for (const bool in_scale : {false, true}) {
      Weights weights = random_weights(random, format, 64, 64);
      if (in_scale ? format == WeightFormat::kBf16 : format == WeightFormat::kNvfp4) continue;
      std::fill_n((in_scale ? weights.scales : weights.codes).begin(), 2, 0xFF);
      if (!std::isnan(run_linear(subject.make, {weights.view}, random.normal(64))[0])) return INFINITY;
    }
  }
  return 0;
}

double check_embed_and_keep(const Subject& subject) {
  Random random(3);
  const Weights table = random_weights(random, WeightFormat::kBf16, 50, 96);
  BackendPlan plan = plan_for_rows(8, 96);
  plan.slots = 3;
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
    const auto out = backend->make_tensor(kRows, width);
    backend->begin_step(step_of_rows(kRows));
    backend->add_norm(*residual, delta.get(), *weight, 1e-6, *out);
    std::vector<float> all = backend->read(*out);
    backend->add_norm(*residual, nullptr, *weight, 1e-5, *out);
    for (const Tensor* more : {out.get(), residual.get()})
      std::ranges::copy(backend->read(*more), std::back_inserter(all));
    return all;
  };
  const std::vector<float> expected = run(reference);
  return worst_error(run(subject.make), expected,
                     [&](size_t i) { return (width + 10) * kFloat32Roundoff * std::abs(expected[i]); });
}

double check_route(const Subject& subject, int rows, int experts, int width) {
  constexpr int kActive = 4;
  const auto run = [&](const MakeBackend& make) {
    Random random(5);
    const auto backend = make(plan_for_rows(rows, width, 0, kActive));
    const auto in = tensor_of(*backend, random.integers(size_t{1} * rows * width, 2), width);
    // The last digit is more than BF16 could hold.
    std::vector<float> gate = random.integers(size_t{1} * experts * width, 600, 0x1p-13F);
    std::vector<float> bias = random.normal(experts, 0.15);
    std::copy_n(gate.begin(), width, gate.end() - width);  // the first and last experts always tie
    bias.back() = bias.front();
    Routing routing{backend->make_indices(rows, kActive), backend->make_tensor(rows, kActive)};
    backend->begin_step(step_of_rows(rows));
    backend->route(*in, {backend->load_vector(gate).get(), backend->load_vector(bias).get(), 2}, routing);
    return std::pair(backend->read(*routing.experts), backend->read(*routing.weights));
  };
  const auto actual = run(subject.make);
  const auto expected = run(reference);
  // Two sigmoids of four roundings each, the sum, the quotient and the scale, on either side.
  const auto bound = [&](size_t i) { return 2 * (8 + kActive + 2) * kFloat32Roundoff * expected.second[i]; };
  return std::max(inequality(actual.first, expected.first), worst_error(actual.second, expected.second, bound));
}

struct MlpWeights {
  Weights gate, up, down;
};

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

struct ExpertsCase {
  int rows;
  int routed;
  bool shared;
  GatedActivation activation;
  int hidden = 288;
  int width = 96;
};

// Formats rotate through gate, up and down, and the inputs are large enough that half of them pass a limit of 7.
double check_experts(const Subject& subject, const ExpertsCase& test) {
  const int active = std::min(test.routed, 2);
  Random random(6);
  std::vector<MlpWeights> mlps;
  mlps.reserve(test.routed + 1);
  for (int i = 0; i <= test.routed; ++i) {
    mlps.push_back({random_weights(random, kFormats[(i + 2) % 3], test.width, test.hidden),
                    random_weights(random, kFormats[(i / 2 + 2) % 3], test.width, test.hidden),
                    random_weights(random, kFormats[i % 3], test.hidden, test.width)});
  }
  const std::vector<float> in = rounded_to_bf16(random.normal(size_t{1} * test.rows * test.hidden, 2.5));
  const std::vector<float> weights = random.normal(size_t{1} * test.rows * active, 0.2, 1);
  std::vector<int> chosen;
  std::vector<double> bounds(in.size());
  for (size_t row = 0; std::cmp_less(row, test.rows); ++row) {
    const auto add_bounds = [&](const MlpWeights& mlp, double weight) {
      size_t i = row * test.hidden;
      for (const double bound : mlp_bounds(mlp, &in[i], test.activation, subject.operand_roundoff))
        bounds[i++] += weight * bound;
    };
    // The last routed expert gets no row.
    const int first = active == 0 ? 0 : random.between(0, test.routed - 2);
    for (int rank = 0; rank < active; ++rank) {
      add_bounds(mlps[chosen.emplace_back((first + rank) % (test.routed - 1))], weights[row * active + rank]);
    }
    if (test.shared) add_bounds(mlps.back(), 1);
  }

  const auto run = [&](const MakeBackend& make) {
    const auto backend = make(plan_for_rows(test.rows, test.hidden, (active + 1) * test.width, active));
    const auto load = [&](const MlpWeights& mlp) {
      return Mlp{backend->load_matrix({&mlp.gate.view, 1}), backend->load_matrix({&mlp.up.view, 1}),
                 backend->load_matrix({&mlp.down.view, 1})};
    };
    MlpLayer layer{.always = test.shared ? load(mlps.back()) : Mlp{}, .activation = test.activation};
    for (int i = 0; i < test.routed; ++i) layer.routed.push_back(load(mlps[i]));
    const Routing routing{backend->make_indices(test.rows, active), backend->make_tensor(test.rows, active)};
    backend->write(*routing.experts, chosen);
    backend->write(*routing.weights, weights);
    const auto out = tensor_of(*backend, in, test.hidden);  // what was there must not show
    backend->begin_step(step_of_rows(test.rows));
    backend->experts(*tensor_of(*backend, in, test.hidden), layer, active == 0 ? nullptr : &routing, *out);
    return backend->read(*out);
  };
  return worst_error(run(subject.make), run(reference), [&](size_t i) { return bounds[i]; });
}

}  // namespace

Checks matrix_checks() {
  using std::placeholders::_1;
  constexpr GatedActivation kClamped{1.702, 7, 1};
  const std::vector all_formats(kFormats.begin(), kFormats.end());
  Checks checks{
      {"linear_mixed_formats", std::bind(check_linear, _1, all_formats, 64, 96, std::vector{1, 9}, false)},
      {"linear_many_rows", std::bind(check_linear, _1, all_formats, 64, 32, std::vector{513}, true)},
      {"linear_every_mxfp8_code", std::bind(check_every_code, _1, WeightFormat::kMxfp8)},
      {"linear_every_nvfp4_code", std::bind(check_every_code, _1, WeightFormat::kNvfp4)},
      {"linear_nan_weights", check_nan_weights},
      {"embed_and_keep_output_rows", check_embed_and_keep},
      {"add_norm_narrow", std::bind(check_add_norm, _1, 96)},
      {"add_norm_real_width", std::bind(check_add_norm, _1, 6144)},
      {"route_one_row", std::bind(check_route, _1, 1, 128, 1024)},
      {"route_ragged", std::bind(check_route, _1, 37, 10, 288)},
      {"experts_one_row", std::bind(check_experts, _1, ExpertsCase{1, 7, true, kClamped})},
      {"experts_batch", std::bind(check_experts, _1, ExpertsCase{23, 7, true, kClamped})},
      {"experts_without_shared", std::bind(check_experts, _1, ExpertsCase{5, 4, false, kClamped})},
      {"experts_many_rows", std::bind(check_experts, _1, ExpertsCase{520, 3, true, kClamped, 32, 32})},
      {"experts_dense_silu", std::bind(check_experts, _1, ExpertsCase{7, 0, true, {}, 96, 352})},
  };
  for (const WeightFormat format : kFormats) {
    checks[fmt::format("linear_{}", name_of(format))] = std::bind(
        check_linear, _1, std::vector{format}, 71, 544, std::vector{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16, 29}, true);
  }
  return checks;
}

}  // namespace dunlin::suite
