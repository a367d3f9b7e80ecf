#include "backend/cuda/products/products.h"

#include <algorithm>
#include <optional>

#include "backend/cuda/products/block_scaled.h"
#include "backend/cuda/products/routing.h"
#include "base/error.h"

namespace dunlin::cuda {
namespace {

constexpr int kItemRows = kItemPanels * kPanelRows;
// The reader of a product has this many planes in flight at once, or twice for the router's narrow ones.
constexpr int kMostSplits = 8;
// A shorter run of tiles would not pay for its plane.
constexpr int kLeastSplitTiles = 4;
// What the system takes of a block's shared memory, and room for the small kernels between two products.
constexpr int kSpareSharedBytes = 5 * 1024;

int largest_tile_bytes(std::span<const PackedPart> parts) {
  int largest = 0;
  for (const PackedPart& part : parts) largest = std::max(largest, part.rows > 0 ? tile_bytes(part.format) : 0);
  return largest;
}

size_t most_visits(const BackendPlan& plan) { return size_t{1} * plan.max_rows * plan.active_experts; }

int most_tiles(size_t visits, int experts, ProductKernel kernel) {
  return static_cast<int>(std::min(visits, experts + visits / most_tokens(kernel)));
}

}  // namespace

MlpDirectory make_directory(const PackedMlp& always, std::span<const PackedMlp> routed, GatedActivation activation,
                            Arena& arena) {
  MlpDirectory directory{.routed_count = static_cast<int>(routed.size()),
                         .routed_width = routed.empty() ? 0 : routed.front().gate.rows,
                         .always = always,
                         .largest_tile_bytes = largest_tile_bytes(std::array{always.gate, always.up, always.down}),
                         .activation = activation,
                         .routed_shape = common_shape(routed)};
  for (const PackedMlp& mlp : routed) {
    directory.largest_tile_bytes =
        std::max(directory.largest_tile_bytes, largest_tile_bytes(std::array{mlp.gate, mlp.up, mlp.down}));
  }
  auto* listed = arena.allocate<PackedMlp>(routed.size());
  if (listed != nullptr) {
    Stream stream;
    stream.copy(listed, routed.data(), routed.size_bytes());
    stream.wait();
  }
  directory.routed = listed;
  return directory;
}

struct Products::State {
  ProductKernel kernel_for(int tokens) const {
    if (tokens <= most_tokens(ProductKernel::kFewTokens)) return ProductKernel::kFewTokens;
    return paths.wgmma ? ProductKernel::kWgmma : ProductKernel::kManyTokens;
  }

  // The width that finishes soonest, counting whole waves of items.
  int tile_tokens(ProductKernel kernel, int rows, int blocks) const {
    const int multiple = token_multiple(kernel);
    if (rows <= most_tokens(kernel)) return round_up(rows, multiple);
    const auto cost = [&](int tokens) {
      return divide_up(divide_up(rows, tokens) * blocks, chip.multiprocessors) * (tokens + multiple);
    };
    int best = most_tokens(kernel);
    for (int tokens = best - multiple; tokens > multiple; tokens -= multiple) {
      if (cost(tokens) < cost(best)) best = tokens;
    }
    return best;
  }

  void set_common_tiles(ProductJob& job, ProductKernel kernel, int rows) const {
    job.rows = rows;
    job.tile_tokens = job.tiles != nullptr ? most_tokens(kernel) : tile_tokens(kernel, rows, job.common.blocks);
    job.common_tiles = job.common.blocks == 0 ? 0 : divide_up(rows, job.tile_tokens);
    job.stage_tokens = std::min(job.tile_tokens, round_up(rows, token_multiple(kernel)));
  }

  static int most_items(const ProductJob& job) {
    return (job.common_tiles * job.common.blocks + job.most_tiles * job.routed.blocks) * job.splits;
  }

  // Splits the columns until every multiprocessor has an item. A single plane is `out` itself, if there is one.
  Summands place_output(ProductJob& job, int depth, int planes, int cols, float* out, int out_stride,
                        int most_splits) const {
    const int stride = round_up(cols, kStrideMultiple);
    const size_t plane = size_t{1} * job.rows * stride;
    const int room = static_cast<int>(std::min<size_t>(plane_floats / (plane * planes), most_splits));
    if (room == 0 && (out == nullptr || planes > 1)) throw std::logic_error("a product is larger than planned");
    job.splits =
        std::max(1, std::min({chip.multiprocessors / most_items(job), room, depth / (kTileCols * kLeastSplitTiles)}));
    planes *= job.splits;
    job.out = planes == 1 && out != nullptr ? FloatRows{out, cols, out_stride} : FloatRows{plane_scratch, cols, stride};
    job.plane_stride = plane;
    return {job.out, plane, planes};
  }

  void run(Stream& stream, ProductKernel kernel, ProductJob& job) const {
    const int stage = job.stage_bytes =
        round_up(job.stage_tokens * kTokenBytes + kItemPanels * job.weight_tile_bytes, 1024);
    // With few tokens a block leaves room for a second one, or for the next kernel to fill its pipeline.
    const int half = chip.shared_bytes_per_multiprocessor / 2 - kSpareSharedBytes;
    const bool shares = kernel == ProductKernel::kFewTokens && (half - kControlBytes) / stage >= 3;
    job.stages = std::min(((shares ? half : chip.shared_bytes_per_block) - kControlBytes) / stage, kMaxStages);
    const int blocks = std::min(most_items(job), chip.multiprocessors * (shares ? 2 : 1));
    // Memory would idle through the small kernels before a product, so it starts to fill a part of the L2 cache.
    const int early_blocks = job.gated ? std::min(blocks, job.common_tiles * job.common.blocks) : blocks;
    if (kernel == ProductKernel::kFewTokens && early_blocks > 0) {
      job.prefetch_tiles = static_cast<int>(chip.l2_bytes / 4) / (early_blocks * kItemPanels * job.weight_tile_bytes);
    }
    launch_product(stream, kernel, blocks, job);
  }

  Summands linear(Stream& stream, int rows, OperandRows in, const PackedMatrix& matrix, FloatRows out,
                  int most_splits) const {
    const ProductKernel kernel = kernel_for(rows);
    ProductJob job{.parts = matrix.parts,
                   .last_part = static_cast<int>(std::ranges::count_if(matrix.parts, &PackedPart::rows)) - 1,
                   .common = {.in = in, .blocks = divide_up(matrix.rows, kItemRows)},
                   .weight_tile_bytes = largest_tile_bytes(matrix.parts)};
    set_common_tiles(job, kernel, rows);
    const Summands result = place_output(job, matrix.cols, 1, matrix.rows, out.data, out.stride, most_splits);
    run(stream, kernel, job);
    return result;
  }

  Chip chip;
  FastPaths paths;
  size_t plane_floats = 0;
  float* plane_scratch = nullptr;
  uint16_t* hidden = nullptr;
  Visit* visits = nullptr;
  ExpertTile* tiles = nullptr;
  int* tile_count = nullptr;
  std::optional<BlockScaledProducts> block_scaled;
};

Products::Products(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena)
    : state_(std::make_unique<State>(chip, paths)) {
  if (plan.experts > kMaxExperts || plan.active_experts > kMaxActiveExperts) {
    fail("the GPU back end routes to at most {} of {} experts, but this model has {} of {}", kMaxActiveExperts,
         kMaxExperts, plan.active_experts, plan.experts);
  }
  const size_t rows = plan.max_rows;
  const size_t mlps = plan.active_experts + 1;
  const size_t routed_width =
      std::max<size_t>(mlps * round_up(plan.max_input_width, kStrideMultiple), kRouterTerms * kMaxExperts);
  const size_t split_floats =
      size_t{2} * chip.multiprocessors * kItemRows * std::min(plan.max_rows, most_tokens(ProductKernel::kWgmma));
  state_->plane_floats = std::max(plan.active_experts > 0 ? rows * routed_width : 0, split_floats);
  state_->plane_scratch = arena.allocate<float>(state_->plane_floats);
  state_->hidden = arena.allocate<uint16_t>(rows * (plan.max_mlp_width + mlps * kStrideMultiple));
  state_->visits = arena.allocate<Visit>(most_visits(plan));
  state_->tiles = arena.zeros<ExpertTile>(most_tiles(most_visits(plan), kMaxExperts, ProductKernel::kFewTokens));
  state_->tile_count = arena.allocate<int>(1);
  if (paths.block_scaled) {
    state_->block_scaled.emplace(chip, paths, plan, arena, state_->plane_scratch, state_->plane_floats);
  }
}

Products::~Products() = default;

Summands Products::linear(Stream& stream, const StepShape& step, OperandRows in, const PackedMatrix& matrix,
                          FloatRows out) {
  if (step.view.rows == 0) return {out};
  if (const auto& library = state_->block_scaled; library && library->takes(step, matrix)) {
    return library->linear(stream, step.view.rows, in, matrix, out);
  }
  return state_->linear(stream, step.view.rows, in, matrix, out, kMostSplits);
}

void Products::route(Stream& stream, const StepShape& step, OperandRows in, const PackedMatrix& gate, const float* bias,
                     int experts, float scale, IndexRows chosen, FloatRows weights) {
  if (step.view.rows == 0) return;
  const Summands terms = state_->linear(stream, step.view.rows, in, gate, {}, 2 * kMostSplits);
  choose_experts(stream, step.view.rows, {terms, bias, experts, scale, chosen, weights});
}

Summands Products::experts(Stream& stream, const StepShape& step, OperandRows in, const MlpDirectory& layer,
                           IndexRows chosen, FloatRows weights, FloatRows out) {
  const State& state = *state_;
  const int rows = step.view.rows;
  if (rows == 0) return {out};
  if (const auto& library = state.block_scaled; library && library->takes(step, layer, chosen)) {
    return library->experts(stream, rows, in, layer, chosen, weights, out, [&](const MlpDirectory& rest, IndexRows of) {
      return experts(stream, step, in, rest, of, weights, out);
    });
  }
  const int active = chosen.cols;
  const int width = layer.always.gate.rows;
  // A routed tile should mostly hold all of its expert's visits, though some experts get twice their share.
  const int usual_tokens = active == 0 ? rows : std::min(rows, 2 * rows * active / layer.routed_count);
  const ProductKernel kernel = state.kernel_for(usual_tokens);

  const OperandRows common_hidden{state.hidden, width, round_up(width, kStrideMultiple)};
  ProductJob up{.gated = 1,
                .activation = layer.activation,
                .parts = {layer.always.gate, layer.always.up},
                .common = {in, common_hidden, divide_up(width, kItemRows / 2)},
                .weight_tile_bytes = layer.largest_tile_bytes};
  if (active > 0) {
    sort_visits(stream, {step.view.places, rows, chosen, weights, layer.routed, layer.routed_count, kernel,
                         state.visits, state.tiles, state.tile_count});
    const OperandRows hidden{common_hidden.row(rows), layer.routed_width,
                             round_up(layer.routed_width, kStrideMultiple)};
    up.routed = {in, hidden, divide_up(layer.routed_width, kItemRows / 2)};
    up.visits = state.visits;
    up.tiles = state.tiles;
    up.tile_count = state.tile_count;
    up.most_tiles = most_tiles(size_t{1} * rows * active, layer.routed_count, kernel);
  }
  state.set_common_tiles(up, kernel, rows);

  const int blocks = divide_up(in.cols, kItemRows);
  ProductJob down = up;
  down.gated = 0;
  down.parts = {layer.always.down};
  down.common = {.in = common_hidden, .blocks = width > 0 ? blocks : 0};
  down.routed = {.in = up.routed.hidden, .blocks = blocks};
  state.set_common_tiles(down, kernel, rows);
  const int depth = active == 0 ? width : width == 0 ? layer.routed_width : std::min(width, layer.routed_width);
  const Summands result =
      state.place_output(down, depth, active + (width > 0 ? 1 : 0), in.cols, out.data, out.stride, kMostSplits);

  state.run(stream, kernel, up);
  state.run(stream, kernel, down);
  return result;
}

}  // namespace dunlin::cuda
