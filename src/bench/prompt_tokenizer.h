#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/token.h"
#include "bench/target.h"

namespace dunlin::bench {

// What it takes to make prompts of a given length. No special tokens are added or dropped.
class PromptTokenizer {
 public:
  virtual ~PromptTokenizer() = default;

  virtual std::vector<TokenId> encode(const std::string& text) const = 0;
  virtual std::string decode(const std::vector<TokenId>& ids) const = 0;

  // The chat template around one user message, with the generation prompt.
  virtual std::string as_user_message(const std::string& text) const = 0;

  // Prompts use the ids below this.
  virtual int vocab_size() const = 0;
};

std::unique_ptr<PromptTokenizer> local_tokenizer(const std::filesystem::path& folder);

// Asks the server, in vLLM's dialect or in llama-server's.
std::unique_ptr<PromptTokenizer> server_tokenizer(const Target& target, const ServedModel& model);

}  // namespace dunlin::bench
