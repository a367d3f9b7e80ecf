#pragma once

#include <string>
#include <string_view>

namespace dunlin {

// One spelling for the name of a tensor or module, or a pattern of such names: that of transformers, without the
// wrappers. "language_model.model.layers.3.block_sparse_moe.experts.0.w1" gives "layers.3.mlp.experts.0.gate_proj".
std::string canonical_name(std::string_view name);

// Whether a text server has no use for the tensor with this canonical name.
bool is_skippable(std::string_view name);

// Returns whether `text` held `from`.
bool replace_first(std::string& text, std::string_view from, std::string_view to);

// Whether it may go unused: only NVFP4 matrices ask for the scale of their inputs.
bool is_optional(std::string_view name);

}  // namespace dunlin
