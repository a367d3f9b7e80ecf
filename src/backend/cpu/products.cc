#include "backend/cpu/products.h"

#include <algorithm>

#include "base/numbers.h"

namespace dunlin::cpu {
namespace {

// A group's operands should stay in the last-level cache, and its sums in the second.
constexpr int kMaxGroupRows = 512;
constexpr size_t kSumsPerTile = size_t{kMaxGroupRows} * kMaxTileWidth;
// Far enough ahead to cover the latency of memory.
constexpr size_t kMinFetchDistance = 8192;

}  // namespace

Products::Products(const Kernels& kernels, const BackendPlan& plan, host::Arena& arena, host::ThreadPool& pool)
    : kernels_(kernels), pool_(pool) {
  const int mlps_per_row = plan.active_experts + 1;
  const size_t column_bytes = plan.max_rows * kernels.tile.operand_bytes();
  inputs_ = arena.allocate(column_bytes * mlps_per_row * round_up(plan.max_input_width, kBlockDepth));
  hidden_ = arena.allocate(column_bytes * (plan.max_mlp_width + mlps_per_row * kBlockDepth));
  for (int thread = 0; thread < pool.threads(); ++thread) sums_.push_back(arena.allocate<float>(2 * kSumsPerTile));
}

void Products::linear(const host::Floats& in, int rows, const PackedMatrix& matrix, const host::Floats& out) {
  start_groups(rows);
  add_groups(nullptr, all_rows_, matrix.depth);
  convert_inputs(in, matrix.depth);
  const int tiles = static_cast<int>(matrix.tiles.size());
  pool_.run(static_cast<int>(groups_.size()) * tiles, [&](int task, int thread) {
    const Group& group = groups_[task / tiles];
    multiply_tile(matrix, task % tiles, group.inputs, group.rows(), sums_[thread]);
    write_tile(matrix, task % tiles, group, sums_[thread], out, false);
  });
}

void Products::experts(const host::Floats& in, int rows, const MlpLayer& layer, const Routing* routing,
                       const host::Floats& out) {
  if (rows == 0) return;
  start_groups(rows);
  if (layer.always.gate) add_groups(&layer.always, all_rows_, in.cols);
  if (routing != nullptr) add_routed_groups(rows, layer, *routing, in.cols);
  convert_inputs(in, in.cols);
  compute_hidden(layer.activation);

  // One thread adds up all the experts for its outputs, in a fixed order, so the result does not depend on timing.
  // Several tiles to a task make longer runs of weights, and reuse the operands while they are near.
  const int tiles = static_cast<int>(packed(*groups_.front().mlp->down).tiles.size());
  const int tiles_per_task = std::max(1, tiles / (8 * pool_.threads()));
  const int width = kernels_.tile.width;
  pool_.run(divide_up(tiles, tiles_per_task), [&](int task, int thread) {
    const int first = task * tiles_per_task;
    const int count = std::min(tiles_per_task, tiles - first);
    for (int row = 0; row < rows; ++row) std::fill_n(out.row(row) + ptrdiff_t{first} * width, count * width, 0);
    for (const Group& group : groups_) {
      for (int tile = first; tile < first + count; ++tile) {
        multiply_tile(packed(*group.mlp->down), tile, group.hidden, group.rows(), sums_[thread]);
        write_tile(packed(*group.mlp->down), tile, group, sums_[thread], out, true);
      }
    }
  });
}

void Products::start_groups(int rows) {
  all_rows_.clear();
  for (int row = 0; row < rows; ++row) all_rows_.push_back({row, 1});
  groups_.clear();
  inputs_used_ = hidden_used_ = 0;
}

void Products::add_groups(const Mlp* mlp, std::span<const Member> members, int depth) {
  for (size_t pieces = divide_up<size_t>(members.size(), kMaxGroupRows); pieces > 0; --pieces) {
    const size_t count = divide_up(members.size(), pieces);
    groups_.push_back({mlp, members.first(count), inputs_ + inputs_used_, hidden_ + hidden_used_});
    members = members.subspan(count);
    const size_t column_bytes = count * kernels_.tile.operand_bytes();
    inputs_used_ += column_bytes * round_up(depth, kBlockDepth);
    if (mlp != nullptr) hidden_used_ += column_bytes * round_up(packed(*mlp->down).depth, kBlockDepth);
  }
}

void Products::add_routed_groups(int rows, const MlpLayer& layer, const Routing& routing, int depth) {
  routed_rows_.resize(layer.routed.size());
  for (std::vector<Member>& members : routed_rows_) members.clear();
  for (int row = 0; row < rows; ++row) {
    const float* weight = host::floats(*routing.weights).row(row);
    for (const int expert : host::integers(*routing.experts).span(row))
      routed_rows_[expert].push_back({row, *weight++});
  }
  for (size_t expert = 0; expert < routed_rows_.size(); ++expert) {
    add_groups(&layer.routed[expert], routed_rows_[expert], depth);
  }
}

void Products::convert_inputs(const host::Floats& in, int depth) {
  constexpr int kRowsPerTask = 16;
  const auto convert = [&](const Group& group, int first) {
    for (int row = first; row < std::min(first + kRowsPerTask, group.rows()); ++row) {
      for (int input = 0; input < depth; input += kBlockDepth) {
        kernels_.to_operands(in.row(group.members[row].row) + input, std::min(kBlockDepth, depth - input), 1,
                             group.inputs + operand_offset(group.rows(), row, input));
      }
    }
  };
  tasks_.clear();
  for (const Group& group : groups_) {
    for (int first = 0; first < group.rows(); first += kRowsPerTask) tasks_.emplace_back(&group, first);
  }
  pool_.run(static_cast<int>(tasks_.size()), [&](int task, int) { convert(*tasks_[task].first, tasks_[task].second); });
}

void Products::compute_hidden(const GatedActivation& activation) {
  tasks_.clear();
  for (const Group& group : groups_) {
    for (size_t tile = 0; tile < packed(*group.mlp->gate).tiles.size(); ++tile) tasks_.emplace_back(&group, tile);
  }
  const int width = kernels_.tile.width;
  pool_.run(static_cast<int>(tasks_.size()), [&](int task, int thread) {
    const auto [group, tile] = tasks_[task];
    const PackedMatrix& gate = packed(*group->mlp->gate);
    const PackedMatrix& up = packed(*group->mlp->up);
    float* gates = sums_[thread];
    float* ups = gates + kSumsPerTile;
    multiply_tile(gate, tile, group->inputs, group->rows(), gates);
    multiply_tile(up, tile, group->inputs, group->rows(), ups);
    for (int row = 0; row < group->rows(); ++row, gates += width, ups += width) {
      kernels_.activate(gates, gate.tiles[tile].scale, ups, up.tiles[tile].scale, activation,
                        group->hidden + operand_offset(group->rows(), row, tile * width));
    }
  });
}

void Products::multiply_tile(const PackedMatrix& matrix, int tile, const uint8_t* operands, int rows,
                             float* sums) const {
  const TileLayout& layout = kernels_.tile;
  const PackedMatrix::Tile& weights = matrix.tiles[tile];
  const size_t code_bytes = layout.code_bytes(weights.encoding, kBlockDepth);
  const size_t scale_bytes = layout.scale_bytes(weights.encoding, kBlockDepth);
  Block block{.encoding = weights.encoding, .codes = weights.codes, .scales = weights.scales};
  for (int input = 0; input < matrix.depth; input += kBlockDepth) {
    block.depth = std::min(kBlockDepth, matrix.depth - input);
    block.upcoming = block.codes + std::max(code_bytes, kMinFetchDistance);
    kernels_.multiply(block, operands + operand_offset(rows, 0, input), rows, sums, layout.width, input > 0);
    block.codes += code_bytes;
    block.scales += scale_bytes;
  }
}

void Products::write_tile(const PackedMatrix& matrix, int tile, const Group& group, const float* sums,
                          const host::Floats& out, bool accumulate) const {
  const int width = kernels_.tile.width;
  for (const Member& member : group.members) {
    kernels_.scale_into(sums, width, matrix.tiles[tile].scale * member.weight,
                        out.row(member.row) + ptrdiff_t{tile} * width, accumulate);
    sums += width;
  }
}

size_t Products::operand_offset(int rows, int row, int input) const {
  const size_t block = input / kBlockDepth;
  return ((block * rows + row) * kBlockDepth + input % kBlockDepth) * kernels_.tile.operand_bytes();
}

}  // namespace dunlin::cpu
