#include "backend/cuda/products/block_scaled.h"

#include <algorithm>
#include <stdexcept>

#include "backend/cuda/row_kernels.h"

namespace dunlin::cuda {
namespace {

// So few that each goes from tile to tile, and from group to group, in a product small enough to check.
constexpr int kTrialMultiprocessors = 4;

void check_planned(size_t needed, size_t planned) {
  if (needed > planned) throw std::logic_error("a block-scaled product is larger than planned");
}

int padded_depth(int cols) { return round_up(cols, kDepthMultiple); }
int whole_panels(int rows) { return round_up(rows, kPanelRows); }

size_t scaled_bytes(WeightFormat format, size_t rows, int cols) {
  return rows * (code_bytes_per_row(format, padded_depth(cols)) + scale_bytes_per_row(format, padded_depth(cols)));
}

ProductSize size_of(int rows, const PackedMatrix& matrix) {
  WeightFormat format = matrix.parts[0].format;
  for (const PackedPart& part : matrix.parts) {
    if (part.rows > 0 && part.format != format) format = WeightFormat::kBf16;
  }
  return {format, rows, 1, whole_panels(matrix.rows), matrix.cols, 1, format == WeightFormat::kNvfp4};
}

MlpSizes sizes_of(const MlpShape& shape, int tokens, int groups) {
  return {{{shape.gated, tokens, groups, 2 * whole_panels(shape.width), shape.hidden, 1, true},
           {shape.down, tokens, groups, whole_panels(shape.hidden), shape.width, 1, false}}};
}

MlpSizes always_sizes(int rows, const MlpDirectory& layer) {
  return sizes_of(common_shape({&layer.always, 1}), rows, 1);
}

MlpSizes routed_sizes(int rows, const MlpDirectory& layer, int active) {
  return sizes_of(layer.routed_shape, rows * active, layer.routed_count);
}

}  // namespace

BlockScaledProducts::BlockScaledProducts(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena,
                                         float* spare, size_t spare_floats)
    : chip_(chip),
      on_trial_(paths.block_scaled_on_trial),
      library_{chip.architecture, on_trial_ ? kTrialMultiprocessors : chip.multiprocessors} {
  library_.workspace = arena.allocate<uint8_t>(library_.workspace_bytes());
  // The widest gate and up fit together, and so a good many routed experts do.
  const int weight_rows = std::max(2 * whole_panels(plan.max_mlp_width), padded_depth(plan.max_input_width));
  weight_bytes_ = scaled_bytes(WeightFormat::kMxfp8, weight_rows, plan.max_input_width);
  weights_ = arena.allocate<uint8_t>(weight_bytes_);

  const size_t rows = plan.max_rows;
  const size_t visits = rows * plan.active_experts;
  const int routed_width = plan.max_mlp_width / std::max(plan.active_experts, 1);
  const int depth = padded_depth(std::max(plan.max_input_width, plan.max_mlp_width));
  const int routed_depth = padded_depth(std::max(plan.max_input_width, routed_width));
  token_values_ = std::max(rows * depth, visits * routed_depth);
  token_codes_ = arena.allocate<uint8_t>(token_values_);
  const size_t routed_scale_rows = visits + size_t{kScaleTileRows} * plan.experts;
  token_scales_ = arena.allocate<uint8_t>(
      std::max(round_up<size_t>(rows, kScaleTileRows) * depth, routed_scale_rows * routed_depth) /
      block_cols(WeightFormat::kNvfp4));
  input_factors_ = arena.allocate<float>(std::max(rows, visits));
  hidden_factors_ = arena.allocate<float>(std::max(rows, visits));
  sorted_ = arena.allocate<Token>(visits);
  spans_ = arena.allocate<TokenSpan>(plan.experts);
  places_ = arena.allocate<int>(visits);

  const auto sum_cols = [&](int width) {
    return std::max(2 * whole_panels(width), whole_panels(plan.max_input_width));
  };
  sum_floats_ = std::max(rows * sum_cols(plan.max_mlp_width), visits * sum_cols(routed_width));
  sums_ = sum_floats_ <= spare_floats ? spare : arena.allocate<float>(sum_floats_);
}

bool BlockScaledProducts::pays(std::span<const ProductSize> products) const {
  double saved = 0;
  for (ProductSize size : products) {
    if (size.format == WeightFormat::kBf16 || size.tokens == 0) return false;
    size.batches = divide_up(size.groups, groups_at_once(size)) * divide_up(size.outputs, rows_at_once(size));
    saved += cycles_saved_by_library(chip_, size);
  }
  return on_trial_ || saved > 0;
}

int BlockScaledProducts::rows_at_once(const ProductSize& size) const {
  const size_t tile_row_bytes = scaled_bytes(size.format, kScaleTileRows, size.depth);
  check_planned(tile_row_bytes, weight_bytes_);
  return static_cast<int>(weight_bytes_ / tile_row_bytes) * kScaleTileRows;
}

int BlockScaledProducts::groups_at_once(const ProductSize& size) const {
  return std::clamp(rows_at_once(size) / round_up(size.outputs, kScaleTileRows), 1, kMostGroups);
}

ScaledRows BlockScaledProducts::token_rows(const ProductSize& size) const {
  check_planned(size_t{1} * size.tokens * padded_depth(size.depth), token_values_);
  return {size.format, padded_depth(size.depth), token_codes_, token_scales_};
}

FloatRows BlockScaledProducts::sum_rows(const ProductSize& size) const {
  check_planned(size_t{1} * size.tokens * size.outputs, sum_floats_);
  return {sums_, size.outputs, size.outputs};
}

// Takes batches of whole groups, or slabs of a matrix that does not fit.
void BlockScaledProducts::multiply(Stream& stream, const ProductSize& size, RewriteJob job, FloatRows sums) const {
  const PackedMlp* experts = job.experts;
  const int most_rows = rows_at_once(size);
  const int most_groups = groups_at_once(size);
  job.cols = size.depth;
  GroupedProduct& product = job.product;
  product = {.tokens = token_rows(size), .weights = token_rows(size), .rows = size.tokens};
  product.weights.codes = weights_;
  product.weights.scales = weights_ + product.weights.code_index(most_rows, 0);
  for (int group = 0; group < size.groups; group += most_groups) {
    product.groups = std::min(most_groups, size.groups - group);
    if (experts != nullptr) {
      job.experts = experts + group;
      product.spans = spans_ + group;
    }
    for (job.first_row = 0; job.first_row < size.outputs; job.first_row += most_rows) {
      product.sums = {sums.data + job.first_row, std::min(most_rows, size.outputs - job.first_row), sums.stride};
      rewrite_weights(stream, job);
      multiply_block_scaled(stream, library_, product);
    }
  }
}

bool BlockScaledProducts::takes(const StepShape& step, const PackedMatrix& matrix) const {
  return !step.decoding && pays(std::array{size_of(step.view.rows, matrix)});
}

Summands BlockScaledProducts::linear(Stream& stream, int rows, OperandRows in, const PackedMatrix& matrix,
                                     FloatRows out) const {
  const ProductSize size = size_of(rows, matrix);
  quantise_tokens(stream, {.tokens = {rows, {.input_scale = matrix.input_scale}},
                           .in = in,
                           .out = token_rows(size),
                           .factors = input_factors_});
  multiply(stream, size, {.parts = matrix.parts}, out);
  // NVFP4 sums still lack the scales of their token and of their part.
  FloatRows sums = out;
  for (const PackedPart& part : matrix.parts) {
    if (part.format != WeightFormat::kNvfp4) break;
    sums.cols = part.rows;
    combine_tokens(stream, {.rows = rows,
                            .tokens = {rows, {.down = part}},
                            .sums = sums,
                            .factors = input_factors_,
                            .depth = matrix.cols,
                            .out = sums});
    sums.data += part.rows;
  }
  return {out};
}

bool BlockScaledProducts::takes(const StepShape& step, const MlpDirectory& layer, IndexRows chosen) const {
  return !step.decoding &&
         (pays(always_sizes(step.view.rows, layer)) || pays(routed_sizes(step.view.rows, layer, chosen.cols)));
}

void BlockScaledProducts::run(Stream& stream, const MlpSizes& sizes, OperandRows in, GatedActivation activation,
                              CombineJob combine) const {
  const auto& [gated, down] = sizes;
  const Tokens& tokens = combine.tokens;
  quantise_tokens(stream, {.tokens = tokens, .in = in, .out = token_rows(gated), .factors = input_factors_});
  const FloatRows gated_sums = sum_rows(gated);
  multiply(stream, gated, {.parts = {tokens.only.gate, tokens.only.up}, .experts = tokens.experts}, gated_sums);
  quantise_tokens(stream, {tokens, in, gated_sums, input_factors_, activation, token_rows(down), hidden_factors_});

  const bool complete = tokens.experts == nullptr && down.format == WeightFormat::kMxfp8 && !combine.adds_to_out;
  combine.sums = complete ? combine.out : sum_rows(down);
  combine.factors = hidden_factors_;
  combine.depth = down.depth;
  multiply(stream, down, {.parts = {tokens.only.down}, .experts = tokens.experts, .down = true}, combine.sums);
  if (!complete) combine_tokens(stream, combine);
}

// The MLPs add to `out` in turn, so that all can share one scratch.
Summands BlockScaledProducts::experts(Stream& stream, int rows, OperandRows in, const MlpDirectory& layer,
                                      IndexRows chosen, FloatRows weights, FloatRows out,
                                      const OtherMlps& run_others) const {
  const MlpSizes always = always_sizes(rows, layer);
  const MlpSizes routed = routed_sizes(rows, layer, chosen.cols);
  const bool takes_always = pays(always);
  const bool takes_routed = pays(routed);
  const bool leaves_any = (!takes_always && layer.always.gate.rows > 0) || (!takes_routed && chosen.cols > 0);
  if (leaves_any) {
    MlpDirectory rest = layer;
    if (takes_always) rest.always = {};
    const Summands others = run_others(rest, takes_routed ? IndexRows{} : chosen);
    if (others.planes > 1 || others.first.data != out.data) add_planes(stream, rows, others, out);
  }
  if (takes_always) {
    run(stream, always, in, layer.activation,
        {.rows = rows, .tokens = {rows, layer.always}, .adds_to_out = leaves_any, .out = out});
  }
  if (takes_routed) {
    group_tokens(stream, {rows, chosen, layer.routed_count, sorted_, spans_, places_});
    run(stream, routed, in, layer.activation,
        {.rows = rows,
         .tokens = {.count = rows * chosen.cols, .experts = layer.routed, .sorted = sorted_},
         .places = places_,
         .weights = weights,
         .adds_to_out = leaves_any || takes_always,
         .out = out});
  }
  return {out};
}

MlpShape common_shape(std::span<const PackedMlp> mlps) {
  if (mlps.empty()) return {};
  const PackedMlp& first = mlps.front();
  const bool alike = std::ranges::all_of(mlps, [&](const PackedMlp& mlp) {
    return mlp.gate.format == first.gate.format && mlp.up.format == first.gate.format &&
           mlp.down.format == first.down.format;
  });
  return alike ? MlpShape{first.gate.format, first.down.format, first.gate.rows, first.down.rows} : MlpShape{};
}

}  // namespace dunlin::cuda
