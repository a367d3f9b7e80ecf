#include "cli/start_engine.h"

#include <algorithm>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/host/machine.h"
#include "backend/reference/reference_backend.h"
#include "base/log.h"
#include "engine/engine.h"
#include "model/gpu_memory.h"
#include "model/memory_plan.h"
#include "selftest/start_check.h"

namespace dunlin {
namespace {

struct CacheDecision {
  CacheFormat format;
  std::string_view reason;
};

CacheDecision decide_cache(CacheChoice choice, Device device, bool checkpoint_asks_for_fp8) {
  if (choice != CacheChoice::kAuto) {
    return {choice == CacheChoice::kFp8 ? CacheFormat::kFp8 : CacheFormat::kBf16, "as requested"};
  }
  if (device == Device::kReference) {
    return {CacheFormat::kFloat32, checkpoint_asks_for_fp8
                                       ? "auto: the reference device does not round, though the checkpoint asks for fp8"
                                       : "auto: the reference device does not round"};
  }
  if (checkpoint_asks_for_fp8) return {CacheFormat::kFp8, "auto: the checkpoint asks for it"};
  return {CacheFormat::kBf16, "auto: the checkpoint asks for nothing narrower"};
}

struct EnginePlan {
  CacheDecision kv;
  CacheDecision index;
  MemoryPlan memory;
  cuda::BackendOptions gpu_options;
};

EnginePlan plan_engine(const EngineOptions& options, const ChosenDevice& device, const ModelConfig& config,
                       const StoredWeights& weights) {
  const CacheDecision kv = decide_cache(options.kv_cache_dtype, device.kind, config.asks_for_fp8_kv);
  const CacheDecision index = decide_cache(options.indexer_kv_dtype, device.kind, false);
  MemoryRequest request{
      .kv_format = kv.format,
      .index_format = index.format,
      .max_sequences = options.max_num_seqs,
      .max_step_rows = options.max_num_batched_tokens.value_or(device.gpu ? kGpuBatchedTokens : kCpuBatchedTokens),
      .max_model_len = options.max_model_len,
      .cache_bytes = options.kv_cache_memory_bytes,
      .threads = device.threads,
      .gpu = device.gpu};
  if (const auto& gpu = device.gpu) {
    const int asked = options.enforce_eager ? 0 : options.max_cudagraph_capture_size.value_or(kDefaultLargestGraph);
    const int largest_graph = std::min({asked, request.max_sequences, request.max_step_rows});
    request.gpu_options = {.paths = device.paths, .largest_graph = largest_graph, .loading_threads = device.threads};
    request.usable_bytes = usable_gpu_bytes({.total_bytes = gpu->chip.total_bytes,
                                             .free_bytes = gpu->module->free_bytes(gpu->index),
                                             .utilization = options.gpu_memory_utilization,
                                             .whatever_is_free = options.kv_cache_memory_bytes.has_value(),
                                             .layers = static_cast<int>(config.layers.size()),
                                             .largest_graph = largest_graph});
  } else {
    request.usable_bytes = host::usable_memory_bytes();
  }
  EnginePlan plan{kv, index, plan_memory(config, weights, request), request.gpu_options};
  plan.gpu_options.reserved_bytes = plan.memory.total_bytes();
  return plan;
}

void warn_of_idle_flags(const EngineOptions& options, bool on_gpu) {
  const auto warn_if = [&](bool given, std::string_view flag, bool overruled, std::string_view by) {
    if (given && !on_gpu) log::warning("{} has no effect without a GPU", flag);
    if (given && on_gpu && overruled) log::warning("{} has no effect beside {}", flag, by);
  };
  warn_if(options.enforce_eager, "--enforce-eager", false, "");
  warn_if(options.max_cudagraph_capture_size.has_value(), "--max-cudagraph-capture-size", options.enforce_eager,
          "--enforce-eager");
  warn_if(options.gpu_memory_utilization.has_value(), "--gpu-memory-utilization",
          options.kv_cache_memory_bytes.has_value(), "--kv-cache-memory-bytes");
}

suite::KernelUse kernel_use(const ModelConfig& config, const StoredWeights& weights, const BackendPlan& plan) {
  std::set<WeightFormat> linear{weights.head ? weights.head->format : weights.embedding.format};
  std::set<WeightFormat> mlp;
  const auto add_mlp = [&](const StoredMlp& it) { mlp.insert({it.gate.format, it.up.format, it.down.format}); };
  for (const StoredLayer& layer : weights.layers) {
    linear.insert({layer.query.format, layer.key.format, layer.value.format, layer.output.format});
    if (layer.indexer) linear.insert({layer.indexer->query.format, layer.indexer->key.format});
    if (layer.mlp) add_mlp(*layer.mlp);
    std::ranges::for_each(layer.experts, add_mlp);
  }
  return {.plan = plan,
          .linear_formats = {linear.begin(), linear.end()},
          .mlp_formats = {mlp.begin(), mlp.end()},
          .hidden_size = config.hidden_size,
          .activation = config.activation,
          .sparse = std::ranges::any_of(config.layers, &LayerConfig::sparse_attention),
          .rotary_pairs = static_cast<int>(config.rotary_frequencies.size()),
          .qk_norm = config.qk_norm};
}

std::unique_ptr<Backend> make_backend(const ChosenDevice& device, const EnginePlan& plan) {
  if (const auto& gpu = device.gpu) return gpu->module->make_backend(gpu->index, plan.memory.backend, plan.gpu_options);
  return device.kind == Device::kReference ? make_reference_backend(plan.memory.backend, device.threads)
                                           : make_cpu_backend(plan.memory.backend, device.threads);
}

std::string with_commas(int number) {
  return number < 1000 ? std::to_string(number) : fmt::format("{},{:03}", with_commas(number / 1000), number % 1000);
}

void log_caches(const EngineOptions& options, const ModelConfig& config, const EnginePlan& plan) {
  log::info("KV cache type: {} ({})", name_of(plan.kv.format), plan.kv.reason);
  if (std::ranges::any_of(config.layers, &LayerConfig::sparse_attention)) {
    log::info("Index key type: {} ({})", name_of(plan.index.format), plan.index.reason);
  } else if (options.indexer_kv_dtype != CacheChoice::kAuto) {
    log::warning("indexer_kv_dtype has no effect: this model has no sparse attention");
  }
}

void log_memory(const EngineOptions& options, const ModelConfig& config, const MemoryPlan& plan, bool on_gpu) {
  log::info("Memory: {} of weights, {}{} to run and {} of KV cache", log::readable_bytes(plan.weight_bytes),
            on_gpu ? "" : "up to ", log::readable_bytes(plan.scratch_bytes), log::readable_bytes(plan.cache_bytes()));
  // InferenceX reads these words from the log, whatever the device.
  log::info("GPU KV cache size: {} tokens{}", with_commas(plan.backend.pages * kPageTokens),
            on_gpu ? "" : " (in host memory)");
  if (options.max_num_seqs > plan.backend.max_rows) {
    log::warning("Only {} of --max-num-seqs {} can run at once, as each takes one of --max-num-batched-tokens",
                 plan.backend.max_rows, options.max_num_seqs);
  }
  const std::string reason = options.max_model_len ? "as requested"
                             : plan.max_model_len == config.max_positions
                                 ? "the model's limit"
                                 : fmt::format("the largest context that fits the KV cache; the model allows {}",
                                               with_commas(config.max_positions));
  log::info("Maximum context length: {} tokens ({})", with_commas(plan.max_model_len), reason);
}

}  // namespace

void check_engine_fits(const EngineOptions& options, const ChosenDevice& device, const ModelConfig& config,
                       const StoredWeights& weights) {
  plan_engine(options, device, config, weights);
}

std::unique_ptr<Generator> start_engine(const EngineOptions& options, ChosenDevice device, const ModelConfig& config,
                                        const StoredWeights& weights) {
  warn_of_idle_flags(options, device.gpu.has_value());
  EnginePlan engine = plan_engine(options, device, config, weights);
  if (device.gpu) {
    // The check comes before the memory is taken, as its verdict decides which kernels need scratch.
    device.paths =
        suite::check_gpu(*device.gpu, device.paths, kernel_use(config, weights, engine.memory.backend), device.threads);
    engine = plan_engine(options, device, config, weights);
  }
  const MemoryPlan& plan = engine.memory;
  std::unique_ptr<Backend> backend = make_backend(device, engine);
  log::info("Model: {}, {} layers. Device: {}, {}", config.family, config.layers.size(), backend->description(),
            device.reason);
  log_caches(options, config, engine);
  log_memory(options, config, plan, device.gpu.has_value());
  if (device.gpu) {
    const int largest = engine.gpu_options.largest_graph;
    log::info("CUDA graphs: {}", largest == 0 ? "off" : fmt::format("decode steps of up to {} sequences", largest));
  }

  Decoder decoder(std::move(backend), config, weights, plan.backend.max_rows, plan.max_step_outputs);
  return std::make_unique<Engine>(std::make_unique<DecoderExecutor>(std::move(decoder)),
                                  EngineLimits{config.vocab_size, plan.max_model_len, plan.backend.slots,
                                               plan.backend.max_rows, plan.max_step_outputs, plan.backend.pages});
}

}  // namespace dunlin
