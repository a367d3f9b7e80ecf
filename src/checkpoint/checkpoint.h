#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/weights.h"

namespace dunlin {

struct Checkpoint {
  ModelConfig config;
  StoredWeights weights;
};

// Checks the configs and every tensor's name, type and shape, but reads no matrix. Throws an Error that names the file
// or setting at fault.
Checkpoint open_checkpoint(const std::filesystem::path& folder);

// The folder's config with seeded random weights, in the formats that the config implies. No weight file is needed.
Checkpoint open_dummy_checkpoint(const std::filesystem::path& folder, uint64_t seed);

constexpr std::string_view kMiniModel = "builtin:m3-mini";

// A miniature M3 with seeded random weights, for a byte tokenizer: 320 tokens, of which 257 ends a reply.
Checkpoint mini_checkpoint(uint64_t seed);

}  // namespace dunlin
