#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// Models from the Hugging Face hub, in the cache that huggingface_hub uses and under its HF_* variables.
namespace dunlin {

enum class HubFiles {
  kTokenizer,  // the tokenizer and the chat template
  kNoWeights,  // those, and the model's configs
  kAll,        // those, and the safetensors
};

// Whether `name` has the form "owner/name" or "name" that the hub allows.
bool is_hub_id(std::string_view name);

// The folder of the model's files at `revision` (a branch, a tag or a commit), downloading those that the cache lacks.
// The folder's name is the commit. To check a config before the long download, ask for kNoWeights, and then for kAll
// with that name as the revision. Without the hub it uses the cache, or throws an Error within seconds.
std::filesystem::path hub_snapshot(const std::string& id, const std::string& revision, HubFiles files);

}  // namespace dunlin
