#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace dunlin {

enum class Device { kAuto, kCpu, kReference };
enum class CacheChoice { kAuto, kBf16, kFp8 };
enum class LoadFormat { kAuto, kDummy };

// The settings that `serve` and `chat` share.
struct EngineOptions {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";  // a folder, a hub id or builtin:m3-mini
  std::string revision = "main";
  LoadFormat load_format = LoadFormat::kAuto;
  uint64_t seed = 0;  // of dummy weights, and of requests that bring none
  Device device = Device::kAuto;
  std::optional<int> threads;
  std::optional<int> max_model_len;
  int max_num_seqs = 256;
  int max_num_batched_tokens = 512;
  CacheChoice kv_cache_dtype = CacheChoice::kAuto;
  CacheChoice indexer_kv_dtype = CacheChoice::kAuto;
  std::optional<uint64_t> kv_cache_memory_bytes;
};

}  // namespace dunlin
