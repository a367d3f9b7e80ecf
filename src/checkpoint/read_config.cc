#include "checkpoint/read_config.h"

#include <algorithm>
#include <limits>

#include "base/log.h"
#include "base/matrix.h"

namespace dunlin {
namespace {

// Several times those of the largest published models.
constexpr int kMaxLayers = 512;
constexpr int kMaxHeads = 1024;
constexpr int kMaxExperts = 1024;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxPositions = 1 << 24;  // float32 holds every position exactly
constexpr int kMaxTopBlocks = 64;
constexpr int kMaxInt = std::numeric_limits<int>::max();

[[noreturn]] void refuse_feature(const Setting& setting, std::string_view feature) {
  setting.refuse(fmt::format("Dunlin does not support {}. Serve a checkpoint without this feature", feature));
}

// These three accept an absent setting.
void expect_flag(const Setting& setting, bool wanted, std::string_view feature) {
  if (setting.flag(wanted) != wanted) refuse_feature(setting, feature);
}

void expect_text(const Setting& setting, std::string_view wanted, std::string_view feature) {
  if (setting && !setting.is(wanted)) refuse_feature(setting, feature);
}

void expect_number(const Setting& setting, int wanted, std::string_view feature) {
  if (setting && setting.number(-kMaxInt, kMaxInt) != wanted) refuse_feature(setting, feature);
}

int read_width(const Setting& setting) {
  const int width = setting.integer(kColumnMultiple, kMaxWidth);
  if (width % kColumnMultiple != 0) {
    refuse_feature(setting, fmt::format("widths that are not multiples of {}", kColumnMultiple));
  }
  return width;
}

std::string read_family(const Setting& root) {
  const Setting type = root["model_type"];
  const std::vector<Setting> classes = root["architectures"].items();
  const Setting& name = classes.empty() ? type : classes.front();
  if (name.is("LlamaForCausalLM") || name.is("llama")) return "Llama";
  if (name.is("Qwen3ForCausalLM") || name.is("qwen3")) return "Qwen3";
  if (name && (name.text().starts_with("MiniMaxM3") || name.text().starts_with("minimax_m3"))) return "MiniMax-M3";
  name.refuse("the supported architectures are MiniMax-M3, LlamaForCausalLM and Qwen3ForCausalLM");
}

AttentionShape read_attention_shape(const Setting& text, std::optional<int> usual_head_dim, int hidden_size) {
  AttentionShape shape;
  shape.query_heads = text["num_attention_heads"].integer(1, kMaxHeads);
  const Setting kv_heads = text["num_key_value_heads"];
  shape.kv_heads = kv_heads ? kv_heads.integer(1, kMaxHeads) : shape.query_heads;
  if (shape.query_heads % shape.kv_heads != 0) {
    kv_heads.refuse(fmt::format("it must divide num_attention_heads, {}", shape.query_heads));
  }
  const Setting head_dim = text["head_dim"];
  shape.head_dim = head_dim ? head_dim.integer(1, kMaxWidth) : usual_head_dim.value_or(hidden_size / shape.query_heads);
  if (shape.head_dim != 64 && shape.head_dim != 128) {
    refuse_feature(head_dim, fmt::format("heads of {} channels, only of 64 or 128", shape.head_dim));
  }
  return shape;
}

std::vector<Setting> per_layer(const Setting& list, size_t layers) {
  std::vector<Setting> items = list.items();
  if (items.size() != layers) list.refuse(fmt::format("it must have one entry for each of the {} layers", layers));
  return items;
}

// Which layers have a feature. MiniMax lists zeros and ones, and transformers the names `off` and `on`.
std::vector<bool> read_schedule(const Setting& numbers, const Setting& names, std::string_view off, std::string_view on,
                                size_t layers) {
  std::vector<bool> numbered;
  if (numbers || !names) {
    for (const Setting& item : per_layer(numbers, layers)) numbered.push_back(item.integer(0, 1) == 1);
  }
  if (!names) return numbered;
  std::vector<bool> named;
  for (const Setting& item : per_layer(names, layers)) {
    if (!item.is(off) && !item.is(on)) item.refuse(fmt::format("only {} and {} are supported", off, on));
    named.push_back(item.is(on));
  }
  if (numbers && named != numbered) names.refuse(fmt::format("{} disagrees, so remove the wrong one", numbers.path()));
  return named;
}

BlockSelection read_block_selection(const Setting& root, const Setting& text, const AttentionShape& attention) {
  const Setting sparse = text["sparse_attention_config"];
  expect_flag(sparse["use_sparse_attention"], true, "dense attention in layers that are listed as sparse");
  expect_text(sparse["sparse_score_type"], "max", "block scores other than max");
  expect_number(sparse["sparse_block_size"].or_alias(text["index_block_size"]), kPageTokens,
                "blocks of other than 128 tokens");
  expect_number(sparse["sparse_num_index_heads"].or_alias(text["index_n_heads"]), attention.kv_heads,
                "a number of index heads other than num_key_value_heads");
  expect_number(sparse["sparse_index_dim"].or_alias(text["index_head_dim"]), attention.head_dim,
                "index heads of a size other than head_dim");
  for (const Setting& place : {root, text, sparse}) {
    const Setting reuse = place["index_topk_freq"];
    if (reuse && reuse.integer(0, kMaxInt) > 1) {
      reuse.refuse("reusing one layer's blocks in others only approximates the model, so remove the key");
    }
  }

  BlockSelection selection;
  selection.top_blocks = sparse["sparse_topk_blocks"].or_alias(text["index_topk_blocks"]).integer(1, kMaxTopBlocks);
  // The forced blocks must fit in the budget.
  if (const Setting local = sparse["sparse_local_block"].or_alias(text["index_local_blocks"])) {
    selection.local_blocks = local.integer(1, selection.top_blocks);
  }
  if (const Setting initial = sparse["sparse_init_block"]) {
    selection.initial_blocks = initial.integer(0, selection.top_blocks - selection.local_blocks);
  }
  return selection;
}

void read_experts(const Setting& text, ModelConfig& config) {
  expect_text(text["scoring_func"], "sigmoid", "router scores other than sigmoid");
  expect_flag(text["norm_topk_prob"], true, "expert weights that are not normalised");
  expect_number(text["n_group"], 1, "expert groups");
  config.experts = text["num_local_experts"].or_alias(text["num_experts"]).integer(1, kMaxExperts);
  config.active_experts = text["num_experts_per_tok"].integer(1, config.experts);
  config.expert_width = read_width(text["intermediate_size"]);
  const Setting shared = text["n_shared_experts"];
  if (!shared || shared.integer(0, 1) == 1) config.shared_width = read_width(text["shared_intermediate_size"]);
  config.routed_scale = text["routed_scaling_factor"].number(1e-6, 1e6);
  config.routing_bias = text["use_routing_bias"].flag(true);
}

void read_m3(const Setting& root, const Setting& text, ModelConfig& config) {
  expect_flag(text["attention_output_gate"], false, "an attention output gate");
  expect_flag(text["use_qk_norm"], true, "M3 without QK norm");
  expect_text(text["qk_norm_type"], "per_head", "QK norms other than per_head");
  config.qk_norm = true;
  config.norm_offset = text["use_gemma_norm"].flag(true) ? 1 : 0;

  // transformers saves "silu" here, and still computes the clamped form.
  if (!text["hidden_act"].is("silu")) expect_text(text["hidden_act"], "swigluoai", "this activation in M3");
  expect_number(text["swiglu_beta"], 1, "an offset other than 1 on the up projection");
  config.activation = {.alpha = static_cast<float>(text["swiglu_alpha"].number(1e-6, 1e6)),
                       .limit = static_cast<float>(text["swiglu_limit"].number(1e-6, 1e30)),
                       .up_offset = 1};

  const size_t layers = config.layers.size();
  const Setting sparse_config = text["sparse_attention_config"];
  const std::vector<bool> sparse = read_schedule(sparse_config["sparse_attention_freq"], text["layer_types"],
                                                 "full_attention", "minimax_m3_sparse", layers);
  const std::vector<bool> routed =
      read_schedule(text["moe_layer_freq"], text["mlp_layer_types"], "dense", "sparse", layers);
  for (size_t i = 0; i < layers; ++i) config.layers[i] = {.sparse_attention = sparse[i], .routed = routed[i]};
  if (const Setting list = sparse_config["sparse_disable_index_value"]) {
    const std::vector<Setting> disabled = per_layer(list, layers);
    for (size_t i = 0; i < layers; ++i) {
      if (sparse[i]) expect_number(disabled[i], 1, "index values");
    }
  }

  if (std::ranges::count(sparse, true) > 0) config.selection = read_block_selection(root, text, config.attention);
  if (std::ranges::count(routed, true) > 0) read_experts(text, config);
  if (std::ranges::count(routed, false) > 0) config.dense_width = read_width(text["dense_intermediate_size"]);
}

void read_llama_or_qwen3(const Setting& text, ModelConfig& config) {
  expect_text(text["hidden_act"], "silu", "activations other than silu in this architecture");
  for (const Setting& type : text["layer_types"].items()) expect_text(type, "full_attention", "sliding windows");
  config.qk_norm = config.family == "Qwen3";
  config.dense_width = read_width(text["intermediate_size"]);
}

Setting text_config(const Setting& root) { return root["text_config"].or_else(root); }

}  // namespace

ModelConfig read_model_config(const Setting& root) {
  ModelConfig config;
  config.family = read_family(root);
  const bool is_m3 = config.family == "MiniMax-M3";
  const bool is_llama = config.family == "Llama";
  const Setting text = text_config(root);

  expect_flag(text["attention_bias"], false, "biases");
  expect_flag(text["mlp_bias"], false, "biases");
  expect_flag(text["rope_interleaved"], false, "interleaved rotation");
  expect_flag(text["use_sliding_window"], false, "sliding windows");
  // Qwen3 states a window's size even when it has none.
  if (config.family != "Qwen3" && text["sliding_window"]) refuse_feature(text["sliding_window"], "sliding windows");

  config.vocab_size = text["vocab_size"].integer(1, kMaxVocabulary);
  config.hidden_size = read_width(text["hidden_size"]);
  config.max_positions = text["max_position_embeddings"].integer(2, kMaxPositions);
  config.layers.resize(text["num_hidden_layers"].integer(1, kMaxLayers));
  config.norm_epsilon = text["rms_norm_eps"].number(1e-30, 1);
  config.tied_embeddings = text["tie_word_embeddings"].flag(false) || root["tie_word_embeddings"].flag(false);
  config.attention = read_attention_shape(text, is_llama ? std::nullopt : std::optional(128), config.hidden_size);
  config.rotary_frequencies = read_rotary_frequencies(text, config.attention.head_dim, is_m3);
  if (is_m3) {
    read_m3(root, text, config);
  } else {
    read_llama_or_qwen3(text, config);
  }
  return config;
}

GenerationDefaults read_generation_defaults(const Setting& generation, const Setting& root, int vocab_size) {
  GenerationDefaults defaults;
  const Setting eos =
      generation["eos_token_id"].or_else(root["eos_token_id"]).or_else(text_config(root)["eos_token_id"]);
  for (const Setting& item : eos && !eos.is_list() ? std::vector{eos} : eos.items()) {
    const TokenId token = item.integer(0, kMaxInt);
    if (token < vocab_size) {
      defaults.eos_tokens.push_back(token);
    } else {
      log::warning("{}, which is outside the vocabulary of {} and so ends no reply", item.describe(), vocab_size);
    }
  }
  if (const Setting value = generation["temperature"]) defaults.temperature = value.number(0, 1e6);
  if (const Setting value = generation["top_p"]) defaults.top_p = value.number(1e-9, 1);
  if (const Setting value = generation["top_k"]) defaults.top_k = std::max(0, value.integer(-1, kMaxInt));
  if (const Setting value = generation["min_p"]) defaults.min_p = value.number(0, 1);
  if (const Setting value = generation["repetition_penalty"]) defaults.repetition_penalty = value.number(1e-6, 1e6);
  return defaults;
}

}  // namespace dunlin
