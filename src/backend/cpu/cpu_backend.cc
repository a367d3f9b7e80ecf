#include "backend/cpu/cpu_backend.h"

#include <fmt/format.h>

#include "backend/cpu/attention.h"
#include "backend/cpu/block_selection.h"
#include "backend/cpu/products.h"
#include "backend/host/host_backend.h"

namespace dunlin::cpu {
namespace {

using host::floats;
using host::integers;
using host::parameters;

class CpuBackend final : public host::HostBackend {
 public:
  CpuBackend(const BackendPlan& plan, int threads, const Kernels& kernels)
      : HostBackend(plan, threads, kernels.logit_math),
        kernels_(kernels),
        products_(kernels, plan_, arena_, pool_),
        cache_(kernels, plan_, arena_),
        selector_(kernels, cache_, arena_, pool_),
        attention_(kernels, cache_, arena_, pool_) {}

  std::string description() const override {
    return fmt::format("cpu ({}, {} threads)", kernels_.name, pool_.threads());
  }

  std::unique_ptr<Matrix> load_matrix(std::span<const MatrixView> parts) override {
    return std::make_unique<PackedMatrix>(parts, kernels_.tile, arena_, pool_);
  }

  void add_norm(Tensor& residual, const Tensor* delta, const Vector& weight, float epsilon, Tensor& out) override {
    const int width = floats(residual).cols;
    for_each_row([&](int row) {
      float* sum = floats(residual).row(row);
      if (delta != nullptr) kernels_.scale_into(floats(*delta).row(row), width, 1, sum, true);
      kernels_.normalise(sum, parameters(weight).data(), width, epsilon, floats(out).row(row));
    });
  }

  void linear(const Tensor& in, const Matrix& matrix, Tensor& out) override {
    products_.linear(floats(in), rows(), packed(matrix), floats(out));
  }

  void select_blocks(int layer, const Tensor& heads, const BlockSelection& rule, Indices& blocks) override {
    selector_.run(layer, slots_, floats(heads), rule, integers(blocks));
  }

  void attend(int layer, const Tensor& heads, const Indices* blocks, Tensor& out) override {
    attention_.run(layer, slots_, floats(heads), blocks == nullptr ? nullptr : &integers(*blocks), floats(out));
  }

  void experts(const Tensor& in, const MlpLayer& layer, const Routing* routing, Tensor& out) override {
    products_.experts(floats(in), rows(), layer, routing, floats(out));
  }

  std::vector<float> read_cache(int page, int layer, CachePart part, int head, int token) override {
    return cache_.read(page, layer, part, head, token);
  }

 private:
  void begin_page(int page, int layer) override { cache_.clear_values(page, layer); }

  void norm_rotate_store_row(int layer, const HeadTransform& transform, const host::Row& row, float* heads) override {
    const AttentionShape& shape = plan_.cache.shape();
    const HeadColumns columns(shape);
    const host::Rotation rotation(parameters(*transform.rotary_frequencies), row.position);
    const auto norm_rotate = [&](int first, int end, const Vector* norm) {
      for (float* head = heads + first; head != heads + end; head += shape.head_dim) {
        if (norm != nullptr)
          kernels_.normalise(head, parameters(*norm).data(), shape.head_dim, transform.epsilon, head);
        kernels_.rotate(head, rotation);
      }
    };
    const auto store = [&](CachePart part, int column, int count) {
      for (int head = 0; head < count; ++head, column += shape.head_dim) {
        cache_.store(row.slot->pages[row.position / kPageTokens], layer, part, head, row.position % kPageTokens,
                     heads + column);
      }
    };
    norm_rotate(0, columns.key, transform.query_norm);
    norm_rotate(columns.key, columns.value, transform.key_norm);
    store(CachePart::kKey, columns.key, shape.kv_heads);
    store(CachePart::kValue, columns.value, shape.kv_heads);
    if (transform.index_key_norm == nullptr) return;
    norm_rotate(columns.index_query, columns.index_key, transform.index_query_norm);
    norm_rotate(columns.index_key, columns.end, transform.index_key_norm);
    store(CachePart::kIndexKey, columns.index_key, 1);
  }

  // Four rows by four experts at a time. At the edges the last row or expert is repeated.
  void router_logits(const host::Floats& in, std::span<const float> gate, int experts, float* logits) override {
    const int expert_tiles = divide_up(experts, 4);
    pool_.run(divide_up(rows(), 4) * expert_tiles, [&](int task, int) {
      const auto row = [&](int i) -> size_t { return std::min(task / expert_tiles * 4 + i, rows() - 1); };
      const auto expert = [&](int i) -> size_t { return std::min(task % expert_tiles * 4 + i, experts - 1); };
      std::array<const float*, 4> inputs{};
      std::array<const float*, 4> weights{};
      for (int i = 0; i < 4; ++i) {
        inputs[i] = in.row(row(i));
        weights[i] = &gate[expert(i) * in.cols];
      }
      std::array<float, 16> sums{};
      kernels_.dot_4x4(inputs.data(), weights.data(), in.cols, sums.data());
      for (int i = 0; i < 16; ++i) logits[row(i / 4) * experts + expert(i % 4)] = sums[i];
    });
  }

  const Kernels& kernels_;
  Products products_;
  PagedCache cache_;
  BlockSelector selector_;
  Attention attention_;
};

}  // namespace
}  // namespace dunlin::cpu

namespace dunlin {

std::unique_ptr<Backend> make_cpu_backend(const BackendPlan& plan, int threads) {
  return std::make_unique<cpu::CpuBackend>(plan, threads, cpu::best_kernels());
}

}  // namespace dunlin
