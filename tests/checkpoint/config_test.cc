#include <cmath>

#include "checkpoint/checkpoint.h"
#include "checkpoint/fixture.h"

namespace dunlin {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using enum WeightFormat;

class Config : public FolderTest {
 protected:
  Checkpoint open(std::string_view base, std::string_view changes = "{}", uint64_t seed = 0) const {
    write_config(base, changes);
    return open_dummy_checkpoint(folder, seed);
  }

  Checkpoint quantised(std::string_view settings, uint64_t seed = 0) const {
    return open(kSmallM3, fmt::format(R"({{"quantization_config": {}}})", settings), seed);
  }

  // The parts that differ between the published checkpoints.
  static std::vector<WeightFormat> formats(const StoredWeights& weights) {
    const StoredLayer& last = weights.layers.back();
    return {weights.head->format,  last.query.format,           last.mlp->up.format,
            last.mlp->down.format, last.experts[0].gate.format, weights.embedding.format};
  }
};

TEST_F(Config, TheTransformersSpellingOfM3MeansTheSame) {
  const auto respelt = R"({
    "sparse_attention_config": null, "moe_layer_freq": null, "rope_theta": null, "rotary_dim": null,
    "hidden_act": "silu", "layer_types": ["full_attention", "minimax_m3_sparse"], "index_topk_blocks": 4,
    "mlp_layer_types": ["dense", "sparse"], "rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.5}})";
  for (const ModelConfig& config : {open(kSmallM3).config, open(kSmallM3, respelt).config}) {
    EXPECT_FALSE(config.layers[0].sparse_attention || config.layers[0].routed);
    EXPECT_TRUE(config.layers[1].sparse_attention && config.layers[1].routed);
    EXPECT_THAT(config.selection, testing::FieldsAre(4, 0, 1));
    EXPECT_THAT(config.activation, testing::FieldsAre(1.702F, 7, 1));
    EXPECT_EQ(config.norm_offset, 1);
    // The bits that transformers computes.
    const std::vector<float>& turns = config.rotary_frequencies;
    ASSERT_EQ(turns.size(), 32);
    EXPECT_THAT((std::vector{turns[1], turns[7], turns[31]}),
                ElementsAre(0x1.3c2cbap-1F, 0x1.18897ep-5F, 0x1.5bc122p-22F));
  }
}

TEST_F(Config, Llama3ScalingHasTheBitsOfTransformers) {
  const std::vector<float> turns = open(kSmallLlama, R"({"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3",
    "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}})")
                                       .config.rotary_frequencies;
  EXPECT_THAT(std::span(turns).subspan(14, 5),
              ElementsAre(0x1.a4ee4p-9F, 0x1.524f36p-10F, 0x1.c26c4p-12F, 0x1.9731eep-14F, 0x1.46831ap-16F));
}

TEST_F(Config, HeadSizeDefaultsDifferBetweenLlamaAndQwen3) {
  EXPECT_THAT(open(kSmallLlama).config.attention, testing::FieldsAre(2, 2, 64));
  EXPECT_THAT(open(kSmallLlama, R"({"architectures": ["Qwen3ForCausalLM"], "sliding_window": 64})").config.attention,
              testing::FieldsAre(2, 2, 128));
}

TEST_F(Config, GenerationSettingsOverrideTheConfig) {
  EXPECT_THAT(open(kSmallLlama, R"({"eos_token_id": 2})").config.generation.eos_tokens, ElementsAre(2));
  write("generation_config.json", "\xEF\xBB\xBF{\"eos_token_id\": [7, 5, 40],\r\n\r\n\"top_k\": 20}\r\n");
  const GenerationDefaults defaults = open(kSmallLlama, R"({"eos_token_id": 2})").config.generation;
  EXPECT_THAT(defaults.eos_tokens, ElementsAre(7, 5));
  EXPECT_EQ(defaults.top_k, 20);
  EXPECT_FALSE(defaults.temperature);
  write("generation_config.json", R"({"top_p": 1.5})");
  EXPECT_THAT(error_of([&] { open(kSmallLlama); }), HasSubstr("generation_config.json: top_p is 1.5"));
}

TEST_F(Config, WhatWouldBeComputedWronglyIsRefusedByName) {
  const std::vector<std::array<std::string_view, 3>> cases{
      {kSmallLlama, R"({"architectures": ["LlamaForCausalLMEagle3"]})", "Eagle3"},
      {kSmallLlama, R"({"attention_bias": true})", "biases"},
      {kSmallLlama, R"({"mlp_bias": true})", "biases"},
      {kSmallLlama, R"({"sliding_window": 512})", "sliding windows"},
      {kSmallLlama, R"({"layer_types": ["sliding_attention"]})", "sliding windows"},
      {kSmallLlama, R"({"rope_scaling": {"type": "yarn", "factor": 4}})", "yarn"},
      {kSmallLlama, R"({"rope_scaling": {"factor": 4}})", "rope_type is missing"},
      {kSmallLlama, R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {kSmallLlama, R"({"hidden_act": "gelu"})", "gelu"},
      {kSmallLlama, R"({"hidden_size": 192})", "heads of 96"},
      {kSmallM3, R"({"attention_output_gate": true})", "output gate"},
      {kSmallM3, R"({"scoring_func": "softmax"})", "softmax"},
      {kSmallM3, R"({"qk_norm_type": "per_layer"})", "per_layer"},
      {kSmallM3, R"({"sparse_attention_config": {"sparse_score_type": "lse"}})", "sparse_score_type"},
      {kSmallM3, R"({"sparse_attention_config": {"sparse_disable_index_value": [0, 0]}})", "index values"},
      {kSmallM3, R"({"sparse_attention_config": {"sparse_block_size": 64}})", "sparse_block_size is 64"},
      {kSmallM3, R"({"sparse_attention_config": {"sparse_topk_blocks": 65}})", "from 1 to 64"},
      {kSmallM3, R"({"sparse_attention_config": {"sparse_init_block": 4}})", "sparse_init_block is 4"},
      {kSmallM3, R"({"sparse_attention_config": null})", "sparse_attention_freq is missing"},
      {kSmallM3, R"({"index_local_blocks": 0})", "index_local_blocks is 0"},
      {kSmallM3, R"({"index_n_heads": 1})", "index heads"},
      {kSmallM3, R"({"index_head_dim": 64})", "index_head_dim"},
      {kSmallM3, R"({"index_topk_freq": 4})", "index_topk_freq"},
      {kSmallM3, R"({"index_topk_blocks": 8})", "index_topk_blocks says otherwise"},
      {kSmallM3, R"({"mlp_layer_types": ["dense", "dense"]})", "moe_layer_freq disagrees"},
      {kSmallM3, R"({"partial_rotary_factor": 0.25})", "gives 32 channels"},
      {kSmallM3, R"({"moe_layer_freq": [0]})", "each of the 2 layers"},
      {kSmallM3, R"({"intermediate_size": 48})", "multiples of 32"},
      {kSmallM3, R"({"num_key_value_heads": 3})", "must divide"},
      {kSmallM3, R"({"num_experts_per_tok": 4})", "from 1 to 3"},
      {kSmallM3, R"({"vocab_size": "40"})", "vocab_size is \"40\""},
      {kSmallM3, R"({"num_hidden_layers": 4294967298})", "num_hidden_layers"},
      {kSmallM3, R"({"quantization_config": {"quant_method": "quark"}})", "MXFP4"},
      {kSmallM3, R"({"quantization_config": {"quant_method": "gptq"}})", "INT4"},
      {kSmallM3, R"({"quantization_config": {"quant_method": "fp8"}})", "block scales"},
      {kSmallM3, R"({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}})",
       "INT4"},
      {kSmallM3, R"({"quantization_config": {"quant_method": "mxfp8", "weight_block_size": [128, 128]}})", "[1, 32]"},
      {kSmallM3, R"({"quantization_config": {"quant_algo": "NVFP4", "group_size": 32}})", "groups of 16"},
  };
  for (const auto& [base, changes, named] : cases) {
    EXPECT_THAT(error_of([&] { open(base, changes); }), AllOf(HasSubstr("config.json"), HasSubstr(named))) << changes;
  }
}

TEST_F(Config, AnyValueUnderAnyKeyIsAcceptedOrRefusedWithAnError) {
  const json values = json::parse(R"([null, true, -1, 0, 0.5, 1e300, 18446744073709551615, "", [], [[]], {"a": 1}])");
  const json base = json::parse(kSmallM3);
  for (const auto& [key, original] : base.items()) {
    for (const json& value : values) {
      EXPECT_THAT(error_of([&] { open(kSmallM3, json{{key, value}}.dump()); }),
                  testing::AnyOf("no error", HasSubstr("config.json: ")));
    }
  }
  write("config.json", R"({"architectures": )" + std::string(200'000, '[') + std::string(200'000, ']') + "}");
  EXPECT_THAT(error_of([&] { open_checkpoint(folder); }), HasSubstr("config.json"));
}

TEST_F(Config, ExclusionsMatchWholePartsOfNamesInEitherSpelling) {
  const auto with = [&](std::string_view list) {
    return formats(quantised(fmt::format(R"({{"quant_algo": "NVFP4", "ignore": {}}})", list)).weights);
  };
  EXPECT_THAT(with(R"(["gate", "proj", "layers.10"])"), ElementsAre(kNvfp4, kNvfp4, kNvfp4, kNvfp4, kNvfp4, kBf16));
  EXPECT_THAT(with(R"(["lm_head", "model.language_model.layers.1.self_attn*", "*gate_up_proj"])"),
              ElementsAre(kBf16, kBf16, kBf16, kNvfp4, kNvfp4, kBf16));
  EXPECT_THAT(with(R"(["language_model.model.layers.1.block_sparse_moe.experts", "re:.*\\.q_proj$"])"),
              ElementsAre(kNvfp4, kBf16, kNvfp4, kNvfp4, kBf16, kBf16));
}

TEST_F(Config, EitherFileCanAskForFp8Kv) {
  EXPECT_FALSE(quantised(R"({"quant_algo": "NVFP4", "kv_cache_quant_algo": null})").config.asks_for_fp8_kv);
  EXPECT_FALSE(quantised(R"({"kv_cache_scheme": {"num_bits": 4, "type": "float"}})").config.asks_for_fp8_kv);
  EXPECT_TRUE(quantised(R"({"kv_cache_scheme": {"num_bits": 8, "type": "float"}})").config.asks_for_fp8_kv);
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}})");
  const Checkpoint checkpoint = open(kSmallM3);
  EXPECT_TRUE(checkpoint.config.asks_for_fp8_kv);
  EXPECT_EQ(checkpoint.weights.layers[0].query.format, kNvfp4);
}

TEST_F(Config, ThePublishedConfigsGiveThePublishedModels) {
  const std::filesystem::path configs = DUNLIN_SOURCE_DIR "/../shared/data/configs";
  if (!std::filesystem::exists(configs)) GTEST_SKIP() << "needs ../shared";
  const Checkpoint bf16 = open_dummy_checkpoint(configs / "MiniMax-M3", 0);
  EXPECT_THAT(formats(bf16.weights), testing::Each(kBf16));
  EXPECT_THAT(bf16.config.attention, testing::FieldsAre(64, 4, 128));
  EXPECT_FALSE(bf16.config.layers[2].sparse_attention);
  EXPECT_THAT(formats(open_dummy_checkpoint(configs / "MiniMax-M3-MXFP8", 0).weights),
              ElementsAre(kBf16, kMxfp8, kMxfp8, kMxfp8, kMxfp8, kBf16));
  const Checkpoint flash = open_dummy_checkpoint(configs / "MiniMax-M3.1-Flash", 0);
  EXPECT_THAT(formats(flash.weights), ElementsAre(kBf16, kMxfp8, kMxfp8, kMxfp8, kNvfp4, kBf16));
  EXPECT_THAT(flash.config.layers[0], testing::FieldsAre(true, false));
}

std::vector<float> values_of(const StoredMatrix& stored) {
  const LoadedMatrix matrix = stored.read();
  std::vector<float> values(static_cast<size_t>(stored.rows) * stored.cols);
  for (int row = 0; row < stored.rows; ++row) {
    matrix.view.decode_row(row, std::span(values).subspan(static_cast<size_t>(row) * stored.cols));
  }
  return values;
}

TEST_F(Config, DummyProjectionsAreSeededAndKeepTheSizeOfTheirInputInEveryFormat) {
  for (const char* settings : {"null", R"({"quant_algo": "MXFP8"})", R"({"quant_algo": "NVFP4"})"}) {
    const StoredLayer layer = quantised(settings, 1).weights.layers[0];
    const std::vector<float> values = values_of(layer.key);
    double sum = 0;
    double squares = 0;
    for (const float value : values) {
      sum += value;
      squares += value * value;
    }
    EXPECT_NEAR(squares / layer.key.rows, 1, 0.15) << settings;
    EXPECT_LT(std::abs(sum), 4 * std::sqrt(squares)) << settings;
    EXPECT_EQ(values, values_of(quantised(settings, 1).weights.layers[0].key));
    EXPECT_NE(values, values_of(quantised(settings, 2).weights.layers[0].key));
    EXPECT_NE(values, values_of(layer.value));
  }
}

TEST_F(Config, TheMiniatureHasEveryKindOfLayerAndFormat) {
  const Checkpoint mini = mini_checkpoint(0);
  EXPECT_THAT(formats(mini.weights), ElementsAre(kBf16, kMxfp8, kMxfp8, kMxfp8, kNvfp4, kBf16));
  EXPECT_FALSE(mini.weights.layers.front().indexer || mini.weights.layers.front().router);
  EXPECT_TRUE(mini.weights.layers.back().indexer);
  EXPECT_THAT(mini.config.generation.eos_tokens, ElementsAre(257));
}

}  // namespace
}  // namespace dunlin
