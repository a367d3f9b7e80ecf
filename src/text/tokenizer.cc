#include "text/tokenizer.h"

#include <algorithm>

#include "base/error.h"
#include "text/nfc.h"
#include "text/tokenizer_files.h"
#include "text/utf8.h"

namespace dunlin {

struct Tokenizer::Tables : TokenizerDefinition {
  explicit Tables(TokenizerDefinition definition)
      : TokenizerDefinition(std::move(definition)), special(bpe.id_count()) {
    std::string buffer;
    for (AddedToken token : added_tokens) {
      special[token.id] = token.special;
      if (token.normalized && nfc) token.text = std::string(to_nfc(token.text, buffer));
      AddedTokenFinder& finder = token.normalized ? normalized_tokens : raw_tokens;
      finder.add(std::move(token));
    }
  }

  AddedTokenFinder raw_tokens, normalized_tokens;
  std::vector<bool> special;
};

namespace {

// Positions in a word are 32 bits wide, and NFC can triple a text.
constexpr size_t kMaxTextBytes = size_t{512} << 20;

// Encodes text that has no added tokens in it.
class PlainEncoder {
 public:
  PlainEncoder(const TokenizerDefinition& definition, std::vector<TokenId>& ids)
      : splits_(definition.splits), words_(definition.bpe), ids_(ids) {
    for (const SplitRule& rule : splits_) searchers_.emplace_back(rule.regex);
  }

  void encode(std::string_view text, size_t stage = 0) {
    if (text.empty()) return;
    if (stage == splits_.size()) return words_.encode(text, ids_);
    const SplitRule& rule = splits_[stage];
    for (size_t position = 0; position < text.size();) {
      const auto [begin, end] = searchers_[stage].find(text, position).value_or(Regex::Match{text.size(), text.size()});
      if (rule.keeps_gaps && begin > position) encode(text.substr(position, begin - position), stage + 1);
      if (rule.keeps_matches) encode(text.substr(begin, end - begin), stage + 1);
      position = end;
    }
  }

 private:
  const std::vector<SplitRule>& splits_;
  std::vector<Regex::Searcher> searchers_;
  Bpe::Encoder words_;
  std::vector<TokenId>& ids_;
};

// Appends the added tokens of `text`, and lets `encode_gap` append the text between them.
template <class EncodeGap>
void cut_added_tokens(const AddedTokenFinder& finder, std::string_view text, std::vector<TokenId>& ids,
                      EncodeGap encode_gap) {
  size_t position = 0;
  while (const auto match = finder.find(text, position)) {
    encode_gap(text.substr(position, match->begin - position));
    ids.push_back(match->id);
    position = match->end;
  }
  encode_gap(text.substr(position));
}

}  // namespace

Tokenizer Tokenizer::load(const std::filesystem::path& folder) {
  return Tokenizer(std::make_shared<Tables>(read_tokenizer_files(folder)));
}

Tokenizer Tokenizer::bytes() {
  constexpr int kBytes = 256;
  TokenizerDefinition definition{.bpe = Bpe(kBytes, 0, false),
                                 .base_vocab_size = kBytes,
                                 .added_tokens = {{.text = "<|start|>", .id = kBytes, .special = true},
                                                  {.text = "<|end|>", .id = kBytes + 1, .special = true}},
                                 .eos_token = "<|end|>"};
  for (int byte = 0; byte < kBytes; ++byte) definition.bpe.add_token(byte, std::string(1, static_cast<char>(byte)));
  for (const AddedToken& token : definition.added_tokens) definition.bpe.set_text(token.id, token.text);
  return Tokenizer(std::make_shared<Tables>(std::move(definition)));
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (text.size() > kMaxTextBytes) fail("cannot tokenize more than {} MiB of text at once", kMaxTextBytes >> 20);
  if (const size_t valid = valid_utf8_prefix(text); valid < text.size()) {
    fail("the text is not valid UTF-8 at byte {}", valid);
  }
  const Tables& tables = *tables_;
  std::vector<TokenId> ids;
  if (add_special_tokens) ids = tables.prefix;
  PlainEncoder encoder(tables, ids);
  std::string buffer;
  cut_added_tokens(tables.raw_tokens, text, ids, [&](std::string_view raw) {
    cut_added_tokens(tables.normalized_tokens, tables.nfc ? to_nfc(raw, buffer) : raw, ids,
                     [&](std::string_view plain) { encoder.encode(plain); });
  });
  if (add_special_tokens) ids.insert(ids.end(), tables.suffix.begin(), tables.suffix.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const TokenId> ids, bool skip_special_tokens) const {
  std::string bytes;
  for (const TokenId id : ids) {
    if (!skip_special_tokens || !is_special(id)) bytes += token_bytes(id);
  }
  return replace_invalid_utf8(bytes);
}

std::string_view Tokenizer::token_bytes(TokenId id) const { return tables_->bpe.text(id); }

bool Tokenizer::is_tag(TokenId id) const {
  const std::string_view text = token_bytes(id);
  return text.starts_with('<') && text.ends_with('>') && !text.starts_with("<|");
}

bool Tokenizer::is_special(TokenId id) const { return id >= 0 && id < vocab_size() && tables_->special[id]; }

std::optional<TokenId> Tokenizer::added_token(std::string_view text) const {
  const auto token = std::ranges::find(tables_->added_tokens, text, &AddedToken::text);
  return token == tables_->added_tokens.end() ? std::nullopt : std::optional(token->id);
}

std::optional<TokenId> Tokenizer::eos_token() const { return added_token(tables_->eos_token); }

int Tokenizer::base_vocab_size() const { return tables_->base_vocab_size; }

int Tokenizer::vocab_size() const { return tables_->bpe.id_count(); }

}  // namespace dunlin
