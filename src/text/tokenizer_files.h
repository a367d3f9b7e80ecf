#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/regex.h"

namespace dunlin {

// One stage of cutting text into words.
struct SplitRule {
  Regex regex;
  bool keeps_matches = true;
  bool keeps_gaps = true;
};

// All that a model's files say about tokenizing.
struct TokenizerDefinition {
  Bpe bpe;  // with the texts of the added tokens
  int base_vocab_size = 0;
  std::vector<AddedToken> added_tokens;
  bool nfc = false;
  std::vector<SplitRule> splits;
  std::vector<TokenId> prefix, suffix;  // what add_special_tokens puts around a text
  std::string eos_token;
};

// Throws an Error that names the file, and what in it is wrong or not supported.
TokenizerDefinition read_tokenizer_files(const std::filesystem::path& folder);

}  // namespace dunlin
