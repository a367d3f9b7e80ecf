#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "base/json.h"

namespace dunlin {

using nlohmann::json;

// Two layers, the second sparse and routed, in MiniMax's spelling.
constexpr std::string_view kSmallM3 = R"({
  "architectures": ["MiniMaxM3SparseForCausalLM"], "vocab_size": 40, "hidden_size": 64, "num_hidden_layers": 2,
  "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "num_attention_heads": 4, "num_key_value_heads": 2,
  "head_dim": 128, "rotary_dim": 64, "rope_theta": 5000000, "hidden_act": "swigluoai", "swiglu_alpha": 1.702,
  "swiglu_limit": 7.0, "moe_layer_freq": [0, 1], "dense_intermediate_size": 96, "intermediate_size": 32,
  "shared_intermediate_size": 64, "num_local_experts": 3, "num_experts_per_tok": 2, "routed_scaling_factor": 2.0,
  "sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_topk_blocks": 4}
})";

constexpr std::string_view kSmallLlama = R"({
  "architectures": ["LlamaForCausalLM"], "vocab_size": 40, "hidden_size": 128, "num_hidden_layers": 1,
  "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_attention_heads": 2, "intermediate_size": 32
})";

template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// Gives each test an empty folder.
class FolderTest : public testing::Test {
 protected:
  FolderTest() {
    std::string pattern = std::filesystem::temp_directory_path() / "checkpoint-XXXXXX";
    folder = mkdtemp(pattern.data());
  }
  ~FolderTest() override { std::filesystem::remove_all(folder); }

  void write(const std::string& name, std::string_view content) const {
    std::ofstream(folder / name, std::ios::binary) << content;
  }

  // `changes` is a JSON merge patch, in which null removes a key.
  void write_config(std::string_view base, std::string_view changes = "{}") const {
    json config = json::parse(base);
    config.merge_patch(json::parse(changes));
    write("config.json", config.dump());
  }

  std::filesystem::path folder;
};

}  // namespace dunlin
