#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/layer_math.h"
#include "base/token.h"

namespace dunlin {

struct LayerConfig {
  bool sparse_attention = false;
  bool routed = false;  // a mixture of experts, not one dense MLP
};

// What generation_config.json suggests to requests that do not say.
struct GenerationDefaults {
  std::vector<TokenId> eos_tokens;
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
};

// One description for M3, M3.1, Llama and Qwen3, whatever the spelling of their config.json.
struct ModelConfig {
  std::string family;  // for people: "MiniMax-M3", "Llama", "Qwen3"
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  std::vector<LayerConfig> layers;

  float norm_epsilon = 0;
  float norm_offset = 0;  // added to every stored norm weight
  bool qk_norm = false;
  bool tied_embeddings = false;

  AttentionShape attention;
  BlockSelection selection;
  // Radians per position. Entry i turns channels (i, i + size()) of each head; later channels stay.
  std::vector<float> rotary_frequencies;

  GatedActivation activation;
  int dense_width = 0;
  int expert_width = 0;
  int shared_width = 0;  // 0 without a shared expert
  int experts = 0;
  int active_experts = 0;
  float routed_scale = 1;
  bool routing_bias = false;

  bool asks_for_fp8_kv = false;
  GenerationDefaults generation;
};

}  // namespace dunlin
