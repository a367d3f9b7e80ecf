#include "model/memory_plan.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"
#include "model/gpu_memory.h"

namespace dunlin {
namespace {

using log::readable_bytes;

// Scoring a prompt takes logits for this many rows at a time, however few sequences run.
constexpr int kMinStepOutputs = 128;
// A thread's tiles of sums and attention, beside its sampler's two copies of the logits.
constexpr uint64_t kThreadBytes = uint64_t{3} << 20;
// The tokenizer, requests and libraries.
constexpr uint64_t kProcessBytes = uint64_t{128} << 20;

uint64_t bytes_of(const StoredMatrix& matrix) {
  return matrix.rows *
         (code_bytes_per_row(matrix.format, matrix.cols) + scale_bytes_per_row(matrix.format, matrix.cols));
}

uint64_t bytes_of(const StoredMlp& mlp) { return bytes_of(mlp.gate) + bytes_of(mlp.up) + bytes_of(mlp.down); }

uint64_t bytes_of(const StoredWeights& weights) {
  // A tied head is held twice: by rows for look-ups, and packed for products.
  uint64_t bytes = bytes_of(weights.embedding) + bytes_of(weights.head ? *weights.head : weights.embedding);
  for (const StoredLayer& layer : weights.layers) {
    bytes += bytes_of(layer.query) + bytes_of(layer.key) + bytes_of(layer.value) + bytes_of(layer.output);
    if (layer.indexer) bytes += bytes_of(layer.indexer->query) + bytes_of(layer.indexer->key);
    if (layer.mlp) bytes += bytes_of(*layer.mlp);
    for (const StoredMlp& expert : layer.experts) bytes += bytes_of(expert) + sizeof(float) * expert.gate.cols;
  }
  return bytes;
}

BackendPlan plan_backend(const ModelConfig& config, const StoredWeights& weights, const MemoryRequest& request) {
  std::vector<CachedLayer> layers;
  int mlp_width = 0;
  for (const StoredLayer& layer : weights.layers) {
    layers.push_back({layer.indexer.has_value(), layer.key_scale, layer.value_scale});
    const int routed_width = layer.experts.empty() ? 0 : config.active_experts * config.expert_width;
    mlp_width = std::max(mlp_width, routed_width + (layer.mlp ? layer.mlp->gate.rows : 0));
  }
  return {.cache = CacheLayout(config.attention, layers, request.kv_format, request.index_format),
          .slots = request.max_sequences,
          .max_rows = request.max_step_rows,
          .max_input_width = std::max(config.hidden_size, HeadColumns(config.attention).key),
          .max_mlp_width = mlp_width,
          .active_experts = config.active_experts,
          .experts = config.experts,
          .max_tokens = request.max_model_len.value_or(config.max_positions),
          .max_outputs = std::min(request.max_step_rows, std::max(request.max_sequences, kMinStepOutputs)),
          .vocabulary = config.vocab_size,
          .top_blocks = config.selection.top_blocks};
}

// `backend` has no pages yet.
uint64_t scratch_bytes(const ModelConfig& config, const BackendPlan& backend, const MemoryRequest& request) {
  if (const auto& gpu = request.gpu) {
    return gpu->module->backend_bytes(gpu->chip, backend, request.gpu_options) +
           gpu_activation_bytes(*gpu->module, config, backend);
  }
  const uint64_t threads = request.threads;
  const HeadColumns columns(config.attention);
  const uint64_t activations = uint64_t{3} * config.hidden_size + columns.end + columns.key;
  const uint64_t operands =
      uint64_t{1} * backend.max_input_width * (backend.active_experts + 1) + backend.max_mlp_width;
  return sizeof(float) *
             (backend.max_rows * (activations + operands) + (backend.max_outputs + 2 * threads) * config.vocab_size) +
         threads * kThreadBytes + kProcessBytes;
}

// A GPU's tables and scratch grow with the longest context, and so leave less room for it.
int longest_context(const ModelConfig& config, const MemoryPlan& plan, const MemoryRequest& request) {
  BackendPlan backend = plan.backend;
  const auto fits = [&](int pages) {
    backend.max_tokens = std::min(pages * kPageTokens, config.max_positions);
    return plan.weight_bytes + scratch_bytes(config, backend, request) + pages * backend.cache.page_bytes() <=
               request.usable_bytes &&
           pages * backend.cache.page_bytes() <= request.cache_bytes.value_or(request.usable_bytes);
  };
  int fitting = 1;
  for (int too_many = divide_up(config.max_positions, kPageTokens) + 1; too_many - fitting > 1;) {
    const int middle = std::midpoint(fitting, too_many);
    (fits(middle) ? fitting : too_many) = middle;
  }
  return std::min(fitting * kPageTokens, config.max_positions);
}

std::string_view remedy(const MemoryPlan& plan, const MemoryRequest& request) {
  if (plan.weight_bytes >= request.usable_bytes) {
    return request.gpu ? "raise --gpu-memory-utilization, or use a smaller or quantised checkpoint, or a larger GPU"
                       : "use a smaller or quantised checkpoint, or a larger machine";
  }
  return request.gpu
             ? "raise --gpu-memory-utilization, or lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"
             : "lower --max-num-batched-tokens, --max-num-seqs or --threads";
}

}  // namespace

MemoryPlan plan_memory(const ModelConfig& config, const StoredWeights& weights, const MemoryRequest& request) {
  if (request.max_model_len > config.max_positions) {
    fail("--max-model-len {} is more than the {} positions of this model (max_position_embeddings in config.json)",
         *request.max_model_len, config.max_positions);
  }
  MemoryPlan plan{
      .backend = plan_backend(config, weights, request),
      .weight_bytes = request.gpu ? gpu_weight_bytes(*request.gpu->module, config, weights) : bytes_of(weights)};
  plan.max_step_outputs = plan.backend.max_outputs;
  if (request.gpu && !request.max_model_len) plan.backend.max_tokens = longest_context(config, plan, request);
  plan.scratch_bytes = scratch_bytes(config, plan.backend, request);

  const uint64_t page_bytes = plan.backend.cache.page_bytes();
  if (plan.weight_bytes + plan.scratch_bytes + page_bytes > request.usable_bytes) {
    fail("the model needs {} for weights and {} to run, but only {} of {}memory is available: {}",
         readable_bytes(plan.weight_bytes), readable_bytes(plan.scratch_bytes), readable_bytes(request.usable_bytes),
         request.gpu ? "GPU " : "", remedy(plan, request));
  }
  const uint64_t spare = request.usable_bytes - plan.weight_bytes - plan.scratch_bytes;
  if (request.cache_bytes > spare) {
    fail("--kv-cache-memory-bytes asks for {}, but the model leaves only {} of memory",
         readable_bytes(*request.cache_bytes), readable_bytes(spare));
  }
  if (request.cache_bytes && *request.cache_bytes < page_bytes) {
    fail("--kv-cache-memory-bytes must be at least {}, which holds one page of {} tokens", page_bytes, kPageTokens);
  }

  const uint64_t wanted_pages = divide_up(plan.backend.max_tokens, kPageTokens);
  const uint64_t required_pages = request.max_model_len ? wanted_pages : 1;
  // The host is shared with other programs, so the cache takes over half of what is left only for one full context.
  const uint64_t spare_pages = spare / page_bytes;
  const uint64_t one_context = std::max(required_pages, std::min(wanted_pages, spare_pages * 9 / 10));
  const uint64_t default_pages = std::min({request.gpu ? spare_pages : std::max(spare_pages / 2, one_context),
                                           spare_pages, wanted_pages * request.max_sequences});
  const uint64_t pages = std::min<uint64_t>(request.cache_bytes ? *request.cache_bytes / page_bytes : default_pages,
                                            std::numeric_limits<int>::max() / kPageTokens);
  plan.backend.pages = static_cast<int>(pages);
  const int capacity = plan.backend.pages * kPageTokens;
  if (pages < required_pages) {
    fail("--max-model-len {} needs {} of KV cache, but there is room for {} ({} tokens): lower it, or {}",
         *request.max_model_len, readable_bytes(required_pages * page_bytes), readable_bytes(pages * page_bytes),
         capacity, request.cache_bytes ? "raise --kv-cache-memory-bytes" : "use --kv-cache-dtype fp8");
  }
  plan.max_model_len = std::min(plan.backend.max_tokens, capacity);
  return plan;
}

}  // namespace dunlin
