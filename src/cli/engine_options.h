#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "text/reply_syntax.h"

namespace dunlin {

enum class Device { kAuto, kCuda, kCpu, kReference };
enum class CacheChoice { kAuto, kBf16, kFp8 };
enum class LoadFormat { kAuto, kDummy };

struct DeviceOptions {
  Device kind = Device::kAuto;
  std::optional<int> threads;
  bool portable_kernels = false;
};

constexpr int kCpuBatchedTokens = 512;
constexpr int kGpuBatchedTokens = 8192;
constexpr int kDefaultLargestGraph = 512;

// The settings that `serve` and `chat` share.
struct EngineOptions {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";  // a folder, a hub id or builtin:m3-mini
  std::string revision = "main";
  LoadFormat load_format = LoadFormat::kAuto;
  uint64_t seed = 0;  // of dummy weights, and of requests that bring none
  DeviceOptions device;
  std::optional<int> max_model_len;
  int max_num_seqs = 256;
  std::optional<int> max_num_batched_tokens;
  CacheChoice kv_cache_dtype = CacheChoice::kAuto;
  CacheChoice indexer_kv_dtype = CacheChoice::kAuto;
  std::optional<uint64_t> kv_cache_memory_bytes;
  std::optional<double> gpu_memory_utilization;
  bool enforce_eager = false;
  std::optional<int> max_cudagraph_capture_size;
  std::optional<Markup> reasoning_parser;
  std::optional<Markup> tool_call_parser;
  bool needs_tool_calls = false;
  std::string chat_template;       // a file, or the template itself
  std::string template_variables;  // a JSON object
};

}  // namespace dunlin
