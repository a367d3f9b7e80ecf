#include "model/gpu_memory.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace dunlin {
namespace {

constexpr double kDefaultUtilization = 0.9;

// The driver reports none of these apart, so they are allowances.
constexpr uint64_t kContextBytes = uint64_t{768} << 20;
constexpr uint64_t kCodeBytes = uint64_t{128} << 20;
constexpr uint64_t kGraphBytes = uint64_t{2} << 20;
constexpr uint64_t kGraphBytesPerLayer = uint64_t{128} << 10;

class WeightCounter {
 public:
  explicit WeightCounter(const cuda::Module& module) : module_(module) {}

  uint64_t of(const StoredMatrix& matrix) const {
    return module_.matrix_bytes(matrix.format, matrix.rows, matrix.cols);
  }
  uint64_t of(const std::vector<float>& values) const {
    return values.empty() ? 0 : module_.vector_bytes(static_cast<int>(values.size()));
  }
  uint64_t of(const StoredMlp& mlp) const { return sum(mlp.gate, mlp.up, mlp.down); }

  uint64_t of(const StoredLayer& layer) const {
    const int experts = static_cast<int>(layer.experts.size());
    uint64_t bytes = sum(layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm, layer.query, layer.key,
                         layer.value, layer.output) +
                     module_.directory_bytes(experts);
    if (const auto& index = layer.indexer) bytes += sum(index->query, index->key, index->query_norm, index->key_norm);
    if (layer.router) bytes += module_.router_gate_bytes(experts, layer.query.cols) + of(layer.router->bias);
    if (layer.mlp) bytes += of(*layer.mlp);
    for (const StoredMlp& expert : layer.experts) bytes += of(expert);
    return bytes;
  }

  template <class... Parts>
  uint64_t sum(const Parts&... parts) const {
    return (of(parts) + ...);
  }

 private:
  const cuda::Module& module_;
};

}  // namespace

uint64_t gpu_weight_bytes(const cuda::Module& module, const ModelConfig& config, const StoredWeights& weights) {
  const WeightCounter counter(module);
  const StoredMatrix& embedding = weights.embedding;
  uint64_t bytes = module.table_bytes(embedding.format, embedding.rows, embedding.cols) +
                   counter.sum(weights.head ? *weights.head : embedding, weights.final_norm, config.rotary_frequencies);
  for (const StoredLayer& layer : weights.layers) bytes += counter.of(layer);
  return bytes;
}

uint64_t gpu_activation_bytes(const cuda::Module& module, const ModelConfig& config, const BackendPlan& plan) {
  const HeadColumns columns(config.attention);
  const auto floats = [&](int cols) { return module.tensor_bytes(plan.max_rows, cols, Precision::kFloat32); };
  const auto operands = [&](int cols) { return module.tensor_bytes(plan.max_rows, cols, Precision::kOperand); };
  const auto indices = [&](int cols) { return module.indices_bytes(plan.max_rows, cols); };
  return 2 * floats(config.hidden_size) + operands(config.hidden_size) + floats(columns.end) + operands(columns.key) +
         indices(config.attention.kv_heads * config.selection.top_blocks) + indices(config.active_experts) +
         floats(config.active_experts) + module.tensor_bytes(plan.max_outputs, config.vocab_size, Precision::kFloat32);
}

uint64_t usable_gpu_bytes(const GpuShare& share) {
  const auto less = [](uint64_t bytes, uint64_t part) { return bytes - std::min(bytes, part); };
  const double utilization = share.whatever_is_free ? 1 : share.utilization.value_or(kDefaultUtilization);
  const auto wanted = static_cast<uint64_t>(utilization * static_cast<double>(share.total_bytes));
  if (share.utilization && !share.whatever_is_free && less(wanted, kContextBytes) > share.free_bytes) {
    fail(
        "--gpu-memory-utilization {} asks for {} of the GPU's {}, but only {} is free: lower it, or stop what else "
        "uses the GPU",
        utilization, log::readable_bytes(wanted), log::readable_bytes(share.total_bytes),
        log::readable_bytes(share.free_bytes));
  }
  // There is a graph for 1, 2 and 4 sequences, and then at most one for every 8.
  const uint64_t graphs = share.largest_graph == 0 ? 0 : 4 + share.largest_graph / 8;
  return less(std::min(less(wanted, kContextBytes), share.free_bytes),
              kCodeBytes + graphs * (kGraphBytes + share.layers * kGraphBytesPerLayer));
}

}  // namespace dunlin
