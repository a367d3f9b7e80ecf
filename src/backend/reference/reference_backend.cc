#include "backend/reference/reference_backend.h"

#include <fmt/format.h>

#include <numeric>
#include <utility>

#include "backend/host/cache_values.h"
#include "backend/host/host_backend.h"
#include "backend/host/rotation.h"

namespace dunlin {
namespace {

using host::floats;
using host::Floats;
using host::integers;
using host::parameters;

// Sixteen running sums in a fixed order: more accurate than one, and the compiler can keep them in vectors.
float dot(const float* a, const float* b, int count) {
  std::array<float, 16> sums{};
  for (int i = 0; i < count; i += 16) {
    for (int lane = 0; lane < 16; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (int lane = 0; lane < 8; ++lane) sums[lane] += sums[lane + 8];
  for (int lane = 0; lane < 4; ++lane) sums[lane] += sums[lane + 4];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

void normalise(const float* in, std::span<const float> weight, float epsilon, float* out) {
  const int count = static_cast<int>(weight.size());
  const float scale = 1 / std::sqrt(dot(in, in, count) / static_cast<float>(count) + epsilon);
  for (int i = 0; i < count; ++i) out[i] = in[i] * scale * weight[i];
}

void rotate(float* head, const host::Rotation& rotation) {
  for (int i = 0; i < rotation.pairs; ++i) {
    const float first = head[i];
    const float second = head[i + rotation.pairs];
    head[i] = first * rotation.cosines[i] - second * rotation.sines[i];
    head[i + rotation.pairs] = second * rotation.cosines[i] + first * rotation.sines[i];
  }
}

float activate(float gate, float up, const GatedActivation& activation) {
  gate = std::min(gate, activation.limit);
  up = std::clamp(up, -activation.limit, activation.limit);
  return gate / (1 + std::exp(-activation.alpha * gate)) * (up + activation.up_offset);
}

float maximum(const float* values, int count) {
  if (!std::all_of(values, values + count, [](float value) { return std::isfinite(value); })) return NAN;
  return *std::max_element(values, values + count);
}

float exponentiate(const float* values, int count, float shift, float scale, float* out) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += out[i] = std::exp((values[i] - shift) * scale);
  return static_cast<float>(sum);
}

struct StackedMatrix final : Matrix {
  std::vector<MatrixView> parts;
  int rows = 0;
};

class ReferenceBackend final : public host::HostBackend {
 public:
  ReferenceBackend(const BackendPlan& plan, int threads)
      : HostBackend(plan, threads, {maximum, exponentiate}),
        shape_(plan.cache.shape()),
        columns_(shape_),
        pages_(arena_.allocate(plan.pages * plan.cache.page_bytes())) {}

  std::string description() const override { return fmt::format("reference (float32, {} threads)", pool_.threads()); }

  std::unique_ptr<Matrix> load_matrix(std::span<const MatrixView> parts) override {
    auto matrix = std::make_unique<StackedMatrix>();
    for (const MatrixView& part : parts) {
      matrix->parts.push_back(copy_to_arena(part));
      matrix->rows += part.rows;
    }
    return matrix;
  }

  void add_norm(Tensor& residual, const Tensor* delta, const Vector& weight, float epsilon, Tensor& out) override {
    for_each_row([&](int row) {
      const std::span sum = floats(residual).span(row);
      for (size_t i = 0; delta != nullptr && i < sum.size(); ++i) sum[i] += floats(*delta).row(row)[i];
      normalise(sum.data(), parameters(weight), epsilon, floats(out).row(row));
    });
  }

  void linear(const Tensor& in, const Matrix& matrix, Tensor& out) override {
    multiply(floats(in), rows(), matrix, floats(out));
  }

  void select_blocks(int layer, const Tensor& heads, const BlockSelection& rule, Indices& blocks) override {
    for_each_row_and_group([&](int index, int group) {
      const host::Row& row = slots_.rows()[index];
      const int own = row.position / kPageTokens;
      std::vector<float> scores(own + 1, -INFINITY);
      for (int position = 0; own >= rule.top_blocks && position <= row.position; ++position) {
        Head key;
        const float score = dot(head_of(heads, index, columns_.index_query, group),
                                cached(row, position, layer, CachePart::kIndexKey, 0, key), shape_.head_dim);
        scores[position / kPageTokens] = std::max(scores[position / kPageTokens], score);
      }
      for (int block = 0; block <= own; ++block) {
        if (block < rule.initial_blocks || block > own - rule.local_blocks) scores[block] = INFINITY;
      }
      std::vector<int> order(own + 1);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
      order.resize(std::min(own + 1, rule.top_blocks));
      std::ranges::sort(order);
      order.resize(rule.top_blocks, kNoBlock);
      std::ranges::copy(order, integers(blocks).span(index).subspan(group * order.size()).begin());
    });
  }

  void attend(int layer, const Tensor& heads, const Indices* blocks, Tensor& out) override {
    const int group_size = shape_.query_heads / shape_.kv_heads;
    const int dim = shape_.head_dim;
    for_each_row_and_group([&](int index, int group) {
      const host::Row& row = slots_.rows()[index];
      const std::vector<int> visible = visible_positions(index, group, blocks);
      const int count = static_cast<int>(visible.size());
      std::vector<std::vector<float>> weights(group_size, std::vector<float>(count));
      Head buffer;
      for (int j = 0; j < count; ++j) {
        const float* key = cached(row, visible[j], layer, CachePart::kKey, group, buffer);
        for (int h = 0; h < group_size; ++h) {
          weights[h][j] = dot(head_of(heads, index, 0, group * group_size + h), key, dim);
        }
      }
      for (int h = 0; h < group_size; ++h) {
        float* scores = weights[h].data();
        const float sum = exponentiate(scores, count, maximum(scores, count), 1 / std::sqrt(dim * 1.0F), scores);
        for (float& weight : weights[h]) weight /= sum;
        std::fill_n(head_of(out, index, 0, group * group_size + h), dim, 0);
      }
      for (int j = 0; j < count; ++j) {
        const float* value = cached(row, visible[j], layer, CachePart::kValue, group, buffer);
        for (int h = 0; h < group_size; ++h) {
          float* result = head_of(out, index, 0, group * group_size + h);
          const float weight = weights[h][j];
          for (int i = 0; i < dim; ++i) result[i] += weight * value[i];
        }
      }
    });
  }

  void experts(const Tensor& in, const MlpLayer& layer, const Routing* routing, Tensor& out) override {
    for (int row = 0; row < rows(); ++row) std::ranges::fill(floats(out).span(row), 0);
    std::vector<Members> members(layer.routed.size());
    Members everyone;
    for (int row = 0; row < rows(); ++row) {
      everyone.emplace_back(row, 1);
      for (int rank = 0; routing != nullptr && rank < integers(*routing->experts).cols; ++rank) {
        members[integers(*routing->experts).row(row)[rank]].emplace_back(row, floats(*routing->weights).row(row)[rank]);
      }
    }
    for (size_t expert = 0; expert < members.size(); ++expert) {
      add_mlp(floats(in), members[expert], layer.routed[expert], layer.activation, floats(out));
    }
    if (layer.always.gate) add_mlp(floats(in), everyone, layer.always, layer.activation, floats(out));
  }

  std::vector<float> read_cache(int page, int layer, CachePart part, int head, int token) override {
    Head buffer;
    const float* values = load(page, token, layer, part, head, buffer);
    return {values, values + shape_.head_dim};
  }

 private:
  using Head = std::array<float, host::kMaxHeadDim>;
  using Members = std::vector<std::pair<int, float>>;  // rows, and the weight that each gives an MLP

  struct Temporary {
    Temporary(size_t rows, int cols) : storage(rows * cols), grid(storage.data(), cols, cols) {}

    std::vector<float> storage;
    Floats grid;
  };

  void norm_rotate_store_row(int layer, const HeadTransform& transform, const host::Row& row, float* heads) override {
    const host::Rotation rotation(parameters(*transform.rotary_frequencies), row.position);
    const auto head_at = [&](int column, size_t head) { return heads + column + head * shape_.head_dim; };
    const auto transformed = [&](float* head, const Vector* norm) {
      if (norm != nullptr) normalise(head, parameters(*norm), transform.epsilon, head);
      rotate(head, rotation);
      return head;
    };
    for (int head = 0; head < shape_.query_heads; ++head) transformed(head_at(0, head), transform.query_norm);
    for (int head = 0; head < shape_.kv_heads; ++head) {
      store(row, layer, CachePart::kKey, head, transformed(head_at(columns_.key, head), transform.key_norm));
      store(row, layer, CachePart::kValue, head, head_at(columns_.value, head));
    }
    if (transform.index_key_norm == nullptr) return;
    for (int head = 0; head < shape_.kv_heads; ++head) {
      transformed(head_at(columns_.index_query, head), transform.index_query_norm);
    }
    store(row, layer, CachePart::kIndexKey, 0, transformed(head_at(columns_.index_key, 0), transform.index_key_norm));
  }

  void router_logits(const Floats& in, std::span<const float> gate, int experts, float* logits) override {
    for_each_row([&](size_t row) {
      for (size_t expert = 0; std::cmp_less(expert, experts); ++expert) {
        logits[row * experts + expert] = dot(&gate[expert * in.cols], in.row(row), in.cols);
      }
    });
  }

  void multiply(const Floats& in, int count, const Matrix& matrix, const Floats& out) {
    constexpr int kOutputsPerTask = 8;
    int first_output = 0;
    for (const MatrixView& part : static_cast<const StackedMatrix&>(matrix).parts) {
      pool_.run(count == 0 ? 0 : divide_up(part.rows, kOutputsPerTask), [&](int task, int) {
        const int first = task * kOutputsPerTask;
        const int outputs = std::min(kOutputsPerTask, part.rows - first);
        const Temporary weights(outputs, part.cols);
        for (int n = 0; n < outputs; ++n) part.decode_row(first + n, weights.grid.span(n));
        for (int row = 0; row < count; ++row) {
          for (int n = 0; n < outputs; ++n) {
            out.row(row)[first_output + first + n] = dot(in.row(row), weights.grid.row(n), part.cols);
          }
        }
      });
      first_output += part.rows;
    }
  }

  void add_mlp(const Floats& in, const Members& members, const Mlp& mlp, const GatedActivation& activation,
               const Floats& out) {
    const int count = static_cast<int>(members.size());
    const int width = static_cast<const StackedMatrix&>(*mlp.gate).rows;
    Temporary io(count, in.cols);
    Temporary gate(count, width);
    Temporary up(count, width);
    for (int i = 0; i < count; ++i) std::ranges::copy(in.span(members[i].first), io.grid.row(i));
    multiply(io.grid, count, *mlp.gate, gate.grid);
    multiply(io.grid, count, *mlp.up, up.grid);
    for (size_t i = 0; i < up.storage.size(); ++i) up.storage[i] = activate(gate.storage[i], up.storage[i], activation);
    multiply(up.grid, count, *mlp.down, io.grid);
    for (int i = 0; i < count; ++i) {
      for (int k = 0; k < out.cols; ++k) out.row(members[i].first)[k] += members[i].second * io.grid.row(i)[k];
    }
  }

  std::vector<int> visible_positions(int row, int group, const Indices* blocks) const {
    const int last = slots_.rows()[row].position;
    std::vector<int> positions;
    const auto add_block = [&](int block) {
      for (int j = block * kPageTokens; j <= last && j < (block + 1) * kPageTokens; ++j) positions.push_back(j);
    };
    if (blocks == nullptr) {
      for (int block = 0; block <= last / kPageTokens; ++block) add_block(block);
      return positions;
    }
    const size_t per_group = integers(*blocks).cols / shape_.kv_heads;
    for (const int block : integers(*blocks).span(row).subspan(group * per_group, per_group)) {
      if (block != kNoBlock) add_block(block);
    }
    return positions;
  }

  template <class Body>
  void for_each_row_and_group(const Body& body) {
    pool_.run(rows() * shape_.kv_heads, [&](int task, int) { body(task % rows(), task / rows()); });
  }

  float* head_of(const Tensor& tensor, int row, int column, size_t head) const {
    return floats(tensor).row(row) + column + head * shape_.head_dim;
  }

  uint8_t* place_of(int page, size_t token, int layer, CachePart part, int head) const {
    const CacheLayout& cache = plan_.cache;
    return pages_ + cache.block_offset(page, layer, part, head) +
           token * shape_.head_dim * bytes_per_value(cache.format(part));
  }

  void store(const host::Row& row, int layer, CachePart part, int head, const float* values) {
    const CacheFormat format = plan_.cache.format(part);
    const size_t width = bytes_per_value(format);
    const float scale = plan_.cache.scale(layer, part);
    uint8_t* place =
        place_of(row.slot->pages[row.position / kPageTokens], row.position % kPageTokens, layer, part, head);
    for (int i = 0; i < shape_.head_dim; ++i) host::store_cache_value(format, values[i] / scale, place + i * width);
  }

  const float* load(int page, int token, int layer, CachePart part, int head, Head& buffer) const {
    const CacheFormat format = plan_.cache.format(part);
    const uint8_t* place = place_of(page, token, layer, part, head);
    if (format == CacheFormat::kFloat32) return reinterpret_cast<const float*>(place);
    const size_t width = bytes_per_value(format);
    const float scale = plan_.cache.scale(layer, part);
    for (int i = 0; i < shape_.head_dim; ++i) buffer[i] = host::load_cache_value(format, place + i * width) * scale;
    return buffer.data();
  }

  const float* cached(const host::Row& row, int position, int layer, CachePart part, int head, Head& buffer) const {
    return load(row.slot->pages[position / kPageTokens], position % kPageTokens, layer, part, head, buffer);
  }

  const AttentionShape shape_;
  const HeadColumns columns_;
  uint8_t* const pages_;
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend(const BackendPlan& plan, int threads) {
  return std::make_unique<ReferenceBackend>(plan, threads);
}

}  // namespace dunlin
