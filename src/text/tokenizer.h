#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace dunlin {

// Byte-level BPE that gives the ids of transformers' AutoTokenizer. Copies share their tables, and every method is safe
// from any thread.
class Tokenizer {
 public:
  // Reads tokenizer.json and, if present, tokenizer_config.json. Throws an Error that names what is not supported.
  static Tokenizer load(const std::filesystem::path& folder);

  // For builtin:m3-mini. Ids 0 to 255 are the bytes, 256 is <|start|> and 257 is <|end|>, the EOS token.
  static Tokenizer bytes();

  // `add_special_tokens` adds what the post-processor puts around a text, such as BOS. A rendered chat has these
  // already. Throws an Error if the text is not UTF-8.
  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const;

  // Always valid UTF-8: see replace_invalid_utf8.
  std::string decode(std::span<const TokenId> ids, bool skip_special_tokens) const;

  // May be part of a character. Empty for an id without text, in or out of range.
  std::string_view token_bytes(TokenId id) const;

  bool is_special(TokenId id) const;

  // Such as <filename>. Some special tokens are, and a model gives them where it means that text.
  bool is_tag(TokenId id) const;

  // The id of the added token, special or not, with this text.
  std::optional<TokenId> added_token(std::string_view text) const;

  // The eos_token of tokenizer_config.json.
  std::optional<TokenId> eos_token() const;

  // Entries of the BPE vocabulary, as transformers' vocab_size. Some models list their special tokens there too.
  int base_vocab_size() const;

  // One more than the largest id, added tokens included.
  int vocab_size() const;

 private:
  struct Tables;
  explicit Tokenizer(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}

  std::shared_ptr<const Tables> tables_;
};

}  // namespace dunlin
