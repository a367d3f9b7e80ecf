#include "cli/start_engine.h"

#include <algorithm>
#include <chrono>

#include "backend/cpu/cpu_backend.h"
#include "backend/host/machine.h"
#include "backend/reference/reference_backend.h"
#include "base/log.h"
#include "engine/engine.h"
#include "model/memory_plan.h"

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
  int threads;
  MemoryPlan memory;
};

EnginePlan plan_engine(const EngineOptions& options, const ModelConfig& config, const StoredWeights& weights) {
  const CacheDecision kv = decide_cache(options.kv_cache_dtype, options.device, config.asks_for_fp8_kv);
  const CacheDecision index = decide_cache(options.indexer_kv_dtype, options.device, false);
  const MemoryRequest request{.usable_bytes = host::usable_memory_bytes(),
                              .kv_format = kv.format,
                              .index_format = index.format,
                              .max_sequences = options.max_num_seqs,
                              .max_step_rows = options.max_num_batched_tokens,
                              .max_model_len = options.max_model_len,
                              .cache_bytes = options.kv_cache_memory_bytes,
                              .threads = options.threads ? *options.threads : host::usable_cores()};
  return {kv, index, request.threads, plan_memory(config, weights, request)};
}

std::string with_commas(int number) {
  return number < 1000 ? std::to_string(number) : fmt::format("{},{:03}", with_commas(number / 1000), number % 1000);
}

void log_plan(const EngineOptions& options, const ModelConfig& config, const MemoryPlan& plan) {
  log::info("Memory: {} of weights, up to {} to run and {} of KV cache", log::readable_bytes(plan.weight_bytes),
            log::readable_bytes(plan.scratch_bytes),
            log::readable_bytes(plan.backend.pages * plan.backend.cache.page_bytes()));
  // InferenceX reads these words from the log, whatever the device.
  log::info("GPU KV cache size: {} tokens (in host memory)", with_commas(plan.backend.pages * kPageTokens));
  if (options.max_num_seqs > options.max_num_batched_tokens) {
    log::warning("Only {} of --max-num-seqs {} can run at once, as each takes one of --max-num-batched-tokens",
                 options.max_num_batched_tokens, options.max_num_seqs);
  }
  const std::string reason = options.max_model_len ? "as requested"
                             : plan.max_model_len == config.max_positions
                                 ? "the model's limit"
                                 : fmt::format("the largest context that fits the KV cache; the model allows {}",
                                               with_commas(config.max_positions));
  log::info("Maximum context length: {} tokens ({})", with_commas(plan.max_model_len), reason);
}

}  // namespace

void check_engine_fits(const EngineOptions& options, const ModelConfig& config, const StoredWeights& weights) {
  plan_engine(options, config, weights);
}

std::unique_ptr<Generator> start_engine(const EngineOptions& options, const ModelConfig& config,
                                        const StoredWeights& weights) {
  const auto [kv, index, threads, plan] = plan_engine(options, config, weights);
  std::unique_ptr<Backend> backend = options.device == Device::kReference
                                         ? make_reference_backend(plan.backend, threads)
                                         : make_cpu_backend(plan.backend, threads);
  log::info("Model: {}, {} layers. Device: {}", config.family, config.layers.size(), backend->description());
  log::info("KV cache type: {} ({})", name_of(kv.format), kv.reason);
  if (std::ranges::any_of(config.layers, &LayerConfig::sparse_attention)) {
    log::info("Index key type: {} ({})", name_of(index.format), index.reason);
  } else if (options.indexer_kv_dtype != CacheChoice::kAuto) {
    log::warning("indexer_kv_dtype has no effect: this model has no sparse attention");
  }
  log_plan(options, config, plan);

  const auto start = std::chrono::steady_clock::now();
  Decoder decoder(std::move(backend), config, weights, plan.backend.max_rows, plan.max_step_outputs);
  log::info("Loaded the weights in {:.1f} s",
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return std::make_unique<Engine>(std::make_unique<DecoderExecutor>(std::move(decoder)),
                                  EngineLimits{config.vocab_size, plan.max_model_len, plan.backend.slots,
                                               plan.backend.max_rows, plan.max_step_outputs, plan.backend.pages});
}

}  // namespace dunlin
