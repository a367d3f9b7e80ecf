#include "checkpoint/checkpoint.h"

#include "checkpoint/read_config.h"
#include "checkpoint/weight_source.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMiniConfig = R"({
  "model_type": "minimax_m3_vl_text", "vocab_size": 320, "eos_token_id": 257, "max_position_embeddings": 1048576,
  "num_hidden_layers": 4, "hidden_size": 256, "rms_norm_eps": 1e-6,
  "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "rotary_dim": 64, "rope_theta": 5e6,
  "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1], "sparse_topk_blocks": 4},
  "moe_layer_freq": [0, 1, 1, 1], "num_local_experts": 8, "num_experts_per_tok": 4, "routed_scaling_factor": 2,
  "dense_intermediate_size": 384, "intermediate_size": 128, "shared_intermediate_size": 128,
  "swiglu_alpha": 1.702, "swiglu_limit": 7,
  "quantization_config": {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "ignored_layers": ["lm_head"]}
})";

struct Description {
  ModelConfig config;
  Quantization quantization;
};

Setting no_settings() { return Setting::parse("{}", ""); }

Description describe(const Setting& root, const Setting& generation, const Setting& modelopt) {
  const Setting quantization = root["quantization_config"].or_else(root["text_config"]["quantization_config"]);
  Description model{read_model_config(root), {quantization, modelopt["quantization"]}};
  model.config.generation = read_generation_defaults(generation, root, model.config.vocab_size);
  model.config.asks_for_fp8_kv = model.quantization.asks_for_fp8_kv();
  return model;
}

Description describe(const fs::path& folder) {
  if (!fs::is_directory(folder)) fail("{} is not a folder; name the folder that holds config.json", folder.string());
  if (!fs::exists(folder / "config.json")) {
    fail("{} has no config.json; name a folder with a checkpoint in the Hugging Face layout", folder.string());
  }
  const auto if_present = [&](const char* name) {
    // A broken link is a file that cannot be read, not a file that was left out.
    return fs::exists(fs::symlink_status(folder / name)) ? Setting::read(folder / name) : no_settings();
  };
  return describe(Setting::read(folder / "config.json"), if_present("generation_config.json"),
                  if_present("hf_quant_config.json"));
}

Checkpoint with_dummy_weights(const Description& model, uint64_t seed) {
  return {model.config, dummy_weights(model.config, model.quantization, seed)};
}

}  // namespace

Checkpoint open_checkpoint(const fs::path& folder) {
  const Description model = describe(folder);
  return {model.config, file_weights(folder, model.config, model.quantization)};
}

Checkpoint open_dummy_checkpoint(const fs::path& folder, uint64_t seed) {
  return with_dummy_weights(describe(folder), seed);
}

Checkpoint mini_checkpoint(uint64_t seed) {
  const Setting root = Setting::parse(kMiniConfig, std::string(kMiniModel));
  return with_dummy_weights(describe(root, no_settings(), no_settings()), seed);
}

}  // namespace dunlin
