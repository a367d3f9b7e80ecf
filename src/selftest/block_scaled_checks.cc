#include "selftest/block_scaled_checks.h"

#include <fmt/format.h>

#include <optional>
#include <span>

#include "base/numbers.h"
#include "selftest/expert_checks.h"
#include "selftest/linear_checks.h"
#include "selftest/runner.h"

namespace dunlin::suite {
namespace {

using enum WeightFormat;
using std::placeholders::_1;

constexpr int kSmallestBlock = 16;
// E4M3 does not hold it, so NVFP4 holds its multiples only under the right input scale.
constexpr float kOddUnit = 17.0F / 16;

// Multiples of `unit` that both formats hold: in each block of 16, E2M1 values of which the first is 6, times a power
// of two below 2^`octaves`. Blocks of MXFP8 then hold them too, if the unit is 1.
std::vector<float> exact_inputs(Random& random, size_t count, float unit, int octaves) {
  std::vector<float> values(count);
  float step = 0;
  for (size_t i = 0; i < count; ++i) {
    if (i % kSmallestBlock == 0) step = std::ldexp(unit, random.between(0, octaves - 1));
    values[i] = step * e2m1_to_float(i % kSmallestBlock == 0 ? 7 : random.between(0, 15));
  }
  return values;
}

// The most that quantising can change each value of a token. MXFP8's scale is under a 224th of its block's largest
// value. NVFP4's step is a sixth of it, rounded as E4M3 under an outer scale of less than the token's largest over
// 6 * 224. E2M1 is off by a fifth of a value, or by a quarter of a step; a subnormal scale may cut six times its error.
std::vector<float> quantising_errors(std::span<const float> token, WeightFormat format) {
  const auto largest = [](std::span<const float> values) {
    return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
  };
  constexpr double kSubnormalError = 0x1p-10;
  const double scale_error = kSubnormalError * largest(token) / (6 * 224);
  const size_t block = format == kMxfp8 ? 32 : 16;
  std::vector<float> errors(token.size());
  for (size_t i = 0; i < token.size(); ++i) {
    const double most = largest(token.subspan(i / block * block, block));
    const double size = std::abs(token[i]);
    errors[i] =
        static_cast<float>(format == kMxfp8 ? std::max(kE4m3Roundoff * size, kSubnormalError * most / 224)
                                            : std::max(size / 5, most / 6 * (1 + kE4m3Roundoff) / 4) + 6 * scale_error);
  }
  return errors;
}

// Zeros, but for what `set` makes 1 or -1. NVFP4's global scale undoes its block scales.
class SignWeights {
 public:
  SignWeights(WeightFormat format, int rows, int cols, int scale_octave = 0) : weights_(format, rows, cols) {
    std::ranges::fill(weights_.scales, format == kMxfp8 ? 127 : float_to_e4m3(std::ldexp(1.0F, scale_octave)));
    if (format == kNvfp4) weights_.view.global_scale = std::ldexp(1.0F, -scale_octave);
  }

  void set(int row, int col, bool negative = false) {
    const size_t place = size_t{1} * row * weights_.view.cols + col;
    const int sign = negative ? 0x80 : 0;
    if (weights_.view.format == kNvfp4) {
      weights_.codes[place / 2] |= (sign >> 4 | 2) << place % 2 * 4;
    } else if (weights_.view.format == kMxfp8) {
      weights_.codes[place] = sign | float_to_e4m3(1);
    } else {
      weights_.codes[2 * place] = 0x80;
      weights_.codes[2 * place + 1] = sign | 0x3F;
    }
  }

  Weights finish() {
    weights_.decode();
    return std::move(weights_);
  }

 private:
  Weights weights_;
};

Weights identity(WeightFormat format, int size) {
  SignWeights weights(format, size, size);
  for (int i = 0; i < size; ++i) weights.set(i, i);
  return weights.finish();
}

// Three parts with scales of their own, the last ragged.
double check_exact_linear(const Subject& subject, WeightFormat format, int rows, int outputs, int depth) {
  Random random(11);
  const float unit = format == kNvfp4 ? kOddUnit : 1;
  std::vector<Weights> parts;
  std::vector<MatrixView> views;
  for (const int part_rows : {64, 128, outputs - 192}) {
    views.push_back(parts.emplace_back(random_weights(random, format, part_rows, depth)).view);
    views.back().input_scale = unit / 32;
  }
  std::vector<float> in = exact_inputs(random, size_t{1} * rows * depth, unit, 4);
  std::vector<double> sizes;
  for (size_t row = 0; std::cmp_less(row, rows); ++row) {
    const std::span token = std::span(in).subspan(row * depth, depth);
    for (float& value : token) value = std::ldexp(value, static_cast<int>(row % 41) - 20);
    for (const Weights& part : parts) std::ranges::copy(part.times(token.data(), true), std::back_inserter(sizes));
  }
  return worst_error(run_linear(subject.make, views, in), run_linear(reference, views, in),
                     [&](size_t i) { return 2 * (depth + 4) * kFloat32Roundoff * sizes[i]; });
}

// The identity matrix reads each activation back. Tokens lie far on both sides of what the input scale covers, and
// some have an outlier that drives the other blocks' scales below E4M3's normal range.
double check_rounding(const Subject& subject, WeightFormat format) {
  constexpr size_t kRows = 61;
  constexpr size_t kDepth = 160;
  Random random(12);
  const Weights weights = identity(format, kDepth);
  std::vector<float> in = rounded_to_bf16(random.normal(kRows * kDepth));
  std::fill_n(in.begin(), kDepth + 32, 0);
  std::vector<float> errors;
  for (size_t row = 0; row < kRows; ++row) {
    const std::span token = std::span(in).subspan(row * kDepth, kDepth);
    if (row % 3 == 2) token[row] *= 0x1p16F;
    for (float& value : token) value = std::ldexp(value, static_cast<int>(row) - 30);
    std::ranges::copy(quantising_errors(token, format), std::back_inserter(errors));
  }
  return worst_error(run_linear(subject.make, {weights.view}, in), in,
                     [&](size_t i) { return errors[i] + 8 * kFloat32Roundoff * std::abs(in[i]); });
}

// What is not finite stays so, in its own row or column alone.
double check_not_finite(const Subject& subject, WeightFormat format) {
  constexpr size_t kSize = 64;
  Random random(13);
  Weights weights = random_weights(random, format, kSize, kSize);
  weights.scales[scale_bytes_per_row(format, kSize)] = 0xFF;
  if (format == kMxfp8) weights.codes[2 * kSize] = 0x7F;
  std::vector<float> in = random.normal(4 * kSize);
  in[kSize + 5] = NAN;
  in[2 * kSize + 40] = -INFINITY;
  const auto finite = [&](const MakeBackend& make) {
    std::vector<float> out = run_linear(make, {weights.view}, in);
    for (float& value : out) value = std::isfinite(value) ? 1 : 0;
    return out;
  };
  return inequality(finite(subject.make), finite(reference));
}

struct MlpFormats {
  WeightFormat gated, down;
};

// Each row takes one input, or the difference of two. The first of each block takes a large one.
Weights picking_weights(Random& random, WeightFormat format, int rows, int cols) {
  SignWeights weights(format, rows, cols, random.between(-3, 3));
  for (int row = 0; row < rows; ++row) {
    const int col = random.between(0, cols - 2);
    weights.set(row, row % kSmallestBlock == 0 ? 0 : col);
    if (row % 2 == 1) weights.set(row, random.between(col + 1, cols - 1), true);
  }
  return weights.finish();
}

// Gates and ups are whole units, so a steep activation with a limit of two gives 0, 1 or 2 times an integer from -1 to
// 3: an E2M1 value, and 6 at the start of each block. There is no shared expert if `shared` is empty.
double check_exact_experts(const Subject& subject, ExpertsCase test, MlpFormats routed,
                           std::optional<MlpFormats> shared) {
  // E4M3 holds their inverses.
  constexpr std::array kInputScales{1.0F, 4.0F / 3, 8.0F / 5, 8.0F / 7};
  test.shared = shared.has_value();
  const auto all_nvfp4 = [](MlpFormats formats) { return formats.gated == kNvfp4 && formats.down == kNvfp4; };
  const float unit = all_nvfp4(routed) && all_nvfp4(shared.value_or(routed)) ? kOddUnit : 1;
  test.activation = {64, 2 * unit, unit};
  Random random(14);
  std::vector<MlpWeights> mlps;
  for (int i = 0; i <= test.routed; ++i) {
    const MlpFormats formats = i < test.routed ? routed : shared.value_or(routed);
    mlps.push_back({picking_weights(random, formats.gated, test.width, test.hidden),
                    picking_weights(random, formats.gated, test.width, test.hidden),
                    random_weights(random, formats.down, test.hidden, test.width)});
    mlps.back().gate.view.input_scale = mlps.back().up.view.input_scale = unit * kInputScales[i % 4];
    mlps.back().down.view.input_scale = unit * unit * kInputScales[(i + 1) % 4];
  }
  const std::vector<float> in = exact_inputs(random, size_t{1} * test.rows * test.hidden, 2 * unit, 2);
  return compare_experts(subject.make, test, mlps, in, random, [&](const MlpWeights& mlp, const float* token) {
    return mlp_bounds(mlp, token, test.activation, 0);
  });
}

// Down reads each hidden value back. Half of the sums pass the limit.
double check_hidden_rounding(const Subject& subject, WeightFormat format, GatedActivation activation) {
  const ExpertsCase test{40, 3, false, activation, 96, 96};
  Random random(15);
  std::vector<MlpWeights> mlps;
  mlps.reserve(test.routed);
  for (int i = 0; i < test.routed; ++i) {
    mlps.push_back({random_weights(random, format, test.width, test.hidden),
                    random_weights(random, format, test.width, test.hidden), identity(format, test.width)});
  }
  const std::vector<float> in = exact_inputs(random, size_t{1} * test.rows * test.hidden, 1, 2);
  return compare_experts(subject.make, test, mlps, in, random, [&](const MlpWeights& mlp, const float* token) {
    const std::vector<double> gates = mlp.gate.times(token, false);
    const std::vector<double> ups = mlp.up.times(token, false);
    std::vector<float> hidden(gates.size());
    for (size_t i = 0; i < hidden.size(); ++i) {
      const double gate = std::min<double>(gates[i], activation.limit);
      const double up = std::clamp<double>(ups[i], -activation.limit, activation.limit) + activation.up_offset;
      hidden[i] = static_cast<float>(gate / (1 + std::exp(-activation.alpha * gate)) * up);
    }
    std::vector<double> bounds = mlp_bounds(mlp, token, activation, 0);
    std::ranges::transform(bounds, quantising_errors(hidden, format), bounds.begin(), std::plus());
    return bounds;
  });
}

ExpertsCase shape(int rows, int routed, int hidden, int width) {
  return {.rows = rows, .routed = routed, .hidden = hidden, .width = width, .first_is_idle = true};
}

}  // namespace

// More than one tile each way, and experts with no token, and with a few on either side of a tile's worth.
Checks quick_block_scaled_checks(WeightFormat format) {
  if (format == kBf16) return {};
  const MlpFormats formats{format, format};
  return {{fmt::format("block_scaled_linear_{}", name_of(format)),
           std::bind(check_exact_linear, _1, format, 270, 327, 288)},
          {fmt::format("block_scaled_experts_{}", name_of(format)),
           std::bind(check_exact_experts, _1, shape(260, 5, 160, 96), formats, formats)}};
}

Checks block_scaled_checks() {
  Checks checks;
  const auto add_experts = [&](std::string_view name, const ExpertsCase& test, MlpFormats routed,
                               std::optional<MlpFormats> shared) {
    checks[fmt::format("block_scaled_experts_{}", name)] = std::bind(check_exact_experts, _1, test, routed, shared);
  };
  add_experts("two_formats", shape(33, 4, 96, 160), {kNvfp4, kNvfp4}, {{kMxfp8, kMxfp8}});
  add_experts("bf16_shared", shape(33, 4, 96, 32), {kNvfp4, kMxfp8}, {{kBf16, kNvfp4}});
  add_experts("bf16_routed", shape(33, 4, 96, 32), {kBf16, kBf16}, {{kMxfp8, kNvfp4}});
  add_experts("of_130", shape(40, 130, 32, 32), {kNvfp4, kNvfp4}, {});
  add_experts("many_visits", shape(520, 3, 32, 32), {kMxfp8, kMxfp8}, {});
  for (const WeightFormat format : {kMxfp8, kNvfp4}) {
    const auto name = [&](std::string_view check) { return fmt::format("block_scaled_{}_{}", check, name_of(format)); };
    checks.merge(quick_block_scaled_checks(format));
    checks[name("linear_in_slabs")] = std::bind(check_exact_linear, _1, format, 5, 600, 32);
    checks[name("linear_deep")] = std::bind(check_exact_linear, _1, format, 3, 200, 2080);
    checks[name("every_code")] = std::bind(check_every_code, _1, format, format == kNvfp4 ? 6 : 1);
    checks[name("rounding")] = std::bind(check_rounding, _1, format);
    checks[name("not_finite")] = std::bind(check_not_finite, _1, format);
    checks[name("hidden_clamped")] = std::bind(check_hidden_rounding, _1, format, GatedActivation{1.702, 7, 1});
    checks[name("hidden_silu")] = std::bind(check_hidden_rounding, _1, format, GatedActivation{});
    add_experts(fmt::format("dense_{}", name_of(format)), shape(7, 0, 96, 352), {format, format}, {{format, format}});
  }
  return checks;
}

Checks on_trial(const Gpu& gpu, Checks checks) {
  for (auto& [name, check] : checks) check = std::bind(std::move(check), gpu_subject(gpu, kOnTrial));
  return checks;
}

}  // namespace dunlin::suite
