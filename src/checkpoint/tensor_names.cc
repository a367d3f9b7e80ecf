#include "checkpoint/tensor_names.h"

#include <algorithm>
#include <array>
#include <utility>

namespace dunlin {

bool replace_first(std::string& text, std::string_view from, std::string_view to) {
  const size_t at = text.find(from);
  if (at != std::string::npos) text.replace(at, from.size(), to);
  return at != std::string::npos;
}

std::string canonical_name(std::string_view name) {
  for (const std::string_view wrapper : {"model.", "language_model.", "model."}) {
    if (name.starts_with(wrapper)) name.remove_prefix(wrapper.size());
  }
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kRenames{{
      {"block_sparse_moe", "mlp"},
      {"mlp.e_score", "mlp.gate.e_score"},
      {".w1", ".gate_proj"},
      {".w3", ".up_proj"},
      {".w2", ".down_proj"},
      {"index_q_", "indexer.q_"},
      {"index_k_", "indexer.k_"},
      {"self_attn.k_scale", "self_attn.k_proj.k_scale"},
      {"self_attn.v_scale", "self_attn.v_proj.v_scale"},
  }};
  std::string canonical(name);
  for (const auto& [from, to] : kRenames) replace_first(canonical, from, to);
  return canonical;
}

bool is_skippable(std::string_view name) {
  constexpr std::array<std::string_view, 5> kOtherModels{"vision_tower.", "multi_modal_projector.", "patch_merge_mlp.",
                                                         "mtp.", "dspark."};
  // Scales of activations that stay unquantised here, and a table that the config determines.
  constexpr std::array<std::string_view, 3> kEndings{".q_scale", ".prob_scale", "rotary_emb.inv_freq"};
  return std::ranges::any_of(kOtherModels, [&](std::string_view start) { return name.starts_with(start); }) ||
         std::ranges::any_of(kEndings, [&](std::string_view end) { return name.ends_with(end); }) ||
         name.find(".mtp.") != std::string_view::npos;
}

bool is_optional(std::string_view name) {
  return name.ends_with(".input_scale") || name.ends_with(".input_global_scale");
}

}  // namespace dunlin
