#include "selftest/linear_checks.h"

#include <fmt/format.h>

#include "selftest/random_weights.h"

namespace dunlin::suite {

std::vector<float> run_linear(const MakeBackend& make, const std::vector<MatrixView>& parts,
                              const std::vector<float>& in) {
  const int depth = parts[0].cols;
  const int rows = static_cast<int>(in.size()) / depth;
  int outputs = 0;
  for (const MatrixView& part : parts) outputs += part.rows;
  BackendPlan plan = plan_for_rows(rows, depth);
  plan.vocabulary = outputs;
  const auto backend = make(plan);
  const auto out = backend->make_tensor(rows, outputs);
  backend->begin_step(step_of_rows(rows));
  backend->linear(*tensor_of(*backend, in, depth, Precision::kOperand), *backend->load_matrix(parts), *out);
  return backend->read(*out);
}

// The identity matrix reads each weight back, and every code under every scale must be exact. MXFP8 scales below 2^-117
// may count as zero.
double check_every_code(const Subject& subject, WeightFormat format, float diagonal) {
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
  for (size_t i = 0; i < kDepth; ++i) identity[i * (kDepth + 1)] = diagonal;
  return inequality(run_linear(subject.make, {weights.view}, identity),
                    run_linear(reference, {weights.view}, identity));
}

namespace {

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

}  // namespace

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

Checks linear_checks() {
  using std::placeholders::_1;
  const std::vector all_formats(kFormats.begin(), kFormats.end());
  Checks checks{
      {"linear_mixed_formats", std::bind(check_linear, _1, all_formats, 64, 96, std::vector{1, 9}, false)},
      {"linear_many_rows", std::bind(check_linear, _1, all_formats, 64, 32, std::vector{513}, true)},
      {"linear_every_tile_width",
       std::bind(check_linear, _1, all_formats, 192, 96, std::vector{17, 64, 65, 128, 129, 161}, true)},
      {"linear_split_columns", std::bind(check_linear, _1, all_formats, 64, 2080, std::vector{1, 18}, true)},
      {"linear_every_mxfp8_code", std::bind(check_every_code, _1, WeightFormat::kMxfp8, 1)},
      {"linear_every_nvfp4_code", std::bind(check_every_code, _1, WeightFormat::kNvfp4, 1)},
      {"linear_nan_weights", check_nan_weights},
  };
  for (const WeightFormat format : kFormats) {
    checks[fmt::format("linear_{}", name_of(format))] = std::bind(
        check_linear, _1, std::vector{format}, 71, 544, std::vector{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16, 29}, true);
  }
  return checks;
}

}  // namespace dunlin::suite
