#include "checkpoint/weight_source.h"

#include <array>

namespace dunlin {
namespace {

using MlpNames = std::array<const char*, 3>;
constexpr MlpNames kProjections{"gate_proj", "up_proj", "down_proj"};
constexpr MlpNames kExpertProjections{"w1", "w3", "w2"};

class Gatherer {
 public:
  Gatherer(const ModelConfig& config, WeightSource& source)
      : config_(config), source_(source), hidden_(config.hidden_size), head_dim_(config.attention.head_dim) {}

  StoredWeights model() const {
    StoredWeights weights;
    weights.embedding = source_.matrix("embed_tokens", config_.vocab_size, hidden_);
    for (const LayerConfig& kind : config_.layers) {
      const std::string prefix = fmt::format("layers.{}.", weights.layers.size());
      StoredLayer& layer = weights.layers.emplace_back();
      layer.attention_norm = norm(prefix + "input_layernorm", hidden_);
      layer.mlp_norm = norm(prefix + "post_attention_layernorm", hidden_);
      add_attention(prefix + "self_attn.", layer);
      if (kind.sparse_attention) layer.indexer = indexer(prefix + "self_attn.index_");
      if (kind.routed) {
        add_experts(prefix + "block_sparse_moe.", layer);
      } else {
        layer.mlp = mlp(prefix + "mlp.", kProjections, config_.dense_width);
      }
    }
    weights.final_norm = norm("norm", hidden_);
    if (!config_.tied_embeddings) weights.head = source_.matrix("lm_head", config_.vocab_size, hidden_);
    return weights;
  }

 private:
  std::vector<float> norm(const std::string& module, int size) const {
    return source_.floats(module + ".weight", {size})();
  }

  StoredMatrix heads(const std::string& module, int count) const {
    return source_.matrix(module, count * head_dim_, hidden_);
  }

  void add_attention(const std::string& prefix, StoredLayer& layer) const {
    layer.query = heads(prefix + "q_proj", config_.attention.query_heads);
    layer.key = heads(prefix + "k_proj", config_.attention.kv_heads);
    layer.value = heads(prefix + "v_proj", config_.attention.kv_heads);
    layer.output = source_.matrix(prefix + "o_proj", hidden_, layer.query.rows);
    layer.key_scale = source_.cache_scale(prefix + "k_proj.k_scale");
    layer.value_scale = source_.cache_scale(prefix + "v_proj.v_scale");
    if (!config_.qk_norm) return;
    layer.query_norm = norm(prefix + "q_norm", head_dim_);
    layer.key_norm = norm(prefix + "k_norm", head_dim_);
  }

  StoredIndexer indexer(const std::string& prefix) const {
    return {.query = heads(prefix + "q_proj", config_.attention.kv_heads),
            .key = heads(prefix + "k_proj", 1),
            .query_norm = norm(prefix + "q_norm", head_dim_),
            .key_norm = norm(prefix + "k_norm", head_dim_)};
  }

  StoredMlp mlp(const std::string& prefix, const MlpNames& names, int width) const {
    return {.gate = source_.matrix(prefix + names[0], width, hidden_),
            .up = source_.matrix(prefix + names[1], width, hidden_),
            .down = source_.matrix(prefix + names[2], hidden_, width)};
  }

  void add_experts(const std::string& prefix, StoredLayer& layer) const {
    layer.router = {.read_gate = source_.floats(prefix + "gate.weight", {config_.experts, hidden_}),
                    .bias = config_.routing_bias
                                ? source_.floats(prefix + "e_score_correction_bias", {config_.experts})()
                                : std::vector<float>(config_.experts)};
    if (config_.shared_width > 0) layer.mlp = mlp(prefix + "shared_experts.", kProjections, config_.shared_width);
    for (int expert = 0; expert < config_.experts; ++expert) {
      const std::string name = fmt::format("{}experts.{}.", prefix, expert);
      layer.experts.push_back(mlp(name, kExpertProjections, config_.expert_width));
    }
  }

  const ModelConfig& config_;
  WeightSource& source_;
  int hidden_;
  int head_dim_;
};

}  // namespace

StoredWeights gather_weights(const ModelConfig& config, WeightSource& source) {
  return Gatherer(config, source).model();
}

}  // namespace dunlin
