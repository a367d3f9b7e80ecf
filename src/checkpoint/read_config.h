#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/settings.h"

namespace dunlin {

// From the whole of a config.json. Refuses any model that the decoder would compute wrongly.
ModelConfig read_model_config(const Setting& root);

// `generation` is generation_config.json, or an absent setting.
GenerationDefaults read_generation_defaults(const Setting& generation, const Setting& root, int vocab_size);

// `text` holds the decoder's keys. Only M3 may leave channels unrotated.
std::vector<float> read_rotary_frequencies(const Setting& text, int head_dim, bool partial);

}  // namespace dunlin
