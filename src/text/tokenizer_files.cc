#include "text/tokenizer_files.h"

#include <array>
#include <functional>
#include <unordered_map>

#include "text/nfc.h"
#include "text/tokenizer_config.h"
#include "text/utf8.h"

namespace dunlin {
namespace {

using nlohmann::json;

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// The Digits stage asks Rust's standard library, which has the digits of Unicode 17.
constexpr std::string_view kDigit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

// The files spell each byte as a character: itself if it is printable, and otherwise the next from U+0100 on.
constexpr auto kByteOfCharacter = [] {
  std::array<int, 0x144> bytes;
  bytes.fill(-1);
  for (int byte = 0, spare = 0x100; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[printable ? byte : spare++] = byte;
  }
  return bytes;
}();

// Empty if some character stands for no byte.
std::optional<std::string> spelled_bytes(std::string_view spelling) {
  std::string bytes;
  for (size_t position = 0; position < spelling.size();) {
    const char32_t character = next_char(spelling, position);
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

const std::string& string_of(const json& value) { return value.get_ref<const std::string&>(); }

[[noreturn]] void refuse(std::string_view part, const json& stage) {
  fail("the {} {} is not supported; Dunlin reads byte-level BPE tokenizers", part, string_of(stage.at("type")));
}

// The stages of one part of the pipeline: none, one, or the members of a Sequence.
std::vector<const json*> stages(const json& part, const char* list) {
  if (part.is_null()) return {};
  if (part.at("type") != "Sequence") return {&part};
  std::vector<const json*> members;
  for (const json& stage : part.at(list)) members.push_back(&stage);
  return members;
}

void require_unset(const json& object, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const json& value = member(object, key);
    const bool unset =
        value.is_null() || value == false || (value.is_string() && string_of(value).empty()) || value == 0;
    if (!unset) fail("the setting {} is not supported", key);
  }
}

std::pair<std::string_view, std::string_view> merge_parts(const json& merge) {
  if (!merge.is_string()) return {string_of(merge.at(0)), string_of(merge.at(1))};
  const std::string_view line = string_of(merge);
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) fail("the merge {:?} does not have two parts", line);
  return {line.substr(0, space), line.substr(space + 1)};
}

// model.vocab, taken out while the file is parsed. As a JSON object it would be most of the loading time.
class Vocabulary {
 public:
  // Returns false for what the document is to leave out.
  bool divert(int depth, json::parse_event_t event, json& parsed) {
    const bool is_key = event == json::parse_event_t::key;
    if (is_key && depth == 1) in_model_ = parsed == "model";
    if (is_key && depth <= 2) in_vocab_ = in_model_ && depth == 2 && parsed == "vocab";
    if (!in_vocab_ || depth != 3) return true;
    if (is_key) entries_.emplace_back(string_of(parsed), nullptr);
    if (event == json::parse_event_t::value && !entries_.empty()) entries_.back().second = parsed;
    return !is_key;
  }

  size_t size() const { return entries_.size(); }

  void add_to(Bpe& bpe) {
    for (const auto& [spelling, number] : entries_) {
      const TokenId id = read_token_id(number);
      if (!bpe.text(id).empty()) fail("two tokens have the id {}", id);
      if (const auto bytes = spelled_bytes(spelling)) {
        bpe.add_token(id, *bytes);
      } else {
        bpe.set_text(id, spelling);
        unspelled_[spelling] = id;
      }
    }
  }

  std::optional<TokenId> find(const Bpe& bpe, const std::string& spelling) const {
    if (const auto bytes = spelled_bytes(spelling)) return bpe.find(*bytes);
    return unspelled_.contains(spelling) ? std::optional(unspelled_.at(spelling)) : std::nullopt;
  }

 private:
  bool in_model_ = false, in_vocab_ = false;
  std::vector<std::pair<std::string, json>> entries_;
  std::unordered_map<std::string, TokenId> unspelled_;
};

Bpe read_bpe(const json& model, Vocabulary& vocab) {
  if (model.value("type", "BPE") != "BPE") refuse("model", model);
  require_unset(model, {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"});
  if (vocab.size() == 0) fail("model.vocab must map tokens to ids");
  const auto& merges = model.at("merges").get_ref<const json::array_t&>();

  Bpe bpe(vocab.size(), merges.size(), model.value("ignore_merges", false));
  vocab.add_to(bpe);
  for (const json& merge : merges) {
    const auto [left, right] = merge_parts(merge);
    const auto left_bytes = spelled_bytes(left), right_bytes = spelled_bytes(right);
    if (!left_bytes || !right_bytes || !bpe.add_merge(*left_bytes, *right_bytes)) {
      fail("the merge of {:?} and {:?} needs a token that is not in the vocabulary", left, right);
    }
  }
  for (int byte = 0; byte < 256; ++byte) {
    // An unknown token matters only where a byte is missing.
    if (!bpe.find(std::string(1, static_cast<char>(byte)))) require_unset(model, {"unk_token"});
  }
  return bpe;
}

SplitRule read_split(const json& stage) {
  const json& pattern = stage.at("pattern");
  SplitRule rule{pattern.contains("String") ? Regex::literal(string_of(pattern.at("String")))
                                            : Regex::from_oniguruma(string_of(pattern.at("Regex")))};
  const std::string& behavior = string_of(stage.at("behavior"));
  if (behavior == "Removed") {
    rule.keeps_matches = stage.value("invert", false);
    rule.keeps_gaps = !rule.keeps_matches;
  } else if (behavior != "Isolated") {
    fail("the Split behavior {} is not supported", behavior);
  }
  return rule;
}

std::vector<SplitRule> read_splits(const json& pre_tokenizer, const TokenizerConfig& config) {
  const std::vector<const json*> all = stages(pre_tokenizer, "pretokenizers");
  std::vector<SplitRule> splits;
  for (const json* stage : all) {
    const json& type = stage->at("type");
    if (type == "Split") {
      splits.push_back(read_split(*stage));
    } else if (type == "Digits") {
      // transformers builds this class's pipeline anew, without the stage. SmolLM2 is such a model.
      if (config.tokenizer_class.starts_with("GPT2Tokenizer")) continue;
      splits.push_back({Regex::from_pcre(std::string(kDigit) + (stage->value("individual_digits", false) ? "" : "+"))});
    } else if (type == "ByteLevel" && stage == all.back()) {
      require_unset(*stage, {"add_prefix_space"});
      if (stage->value("use_regex", true)) splits.push_back({Regex::from_oniguruma(kGpt2Words)});
      return splits;
    } else {
      refuse("pre-tokenizer", *stage);
    }
  }
  fail("a pre-tokenizer that does not end with ByteLevel is not supported; Dunlin reads byte-level BPE tokenizers");
}

bool read_nfc(const json& normalizer) {
  const std::vector<const json*> all = stages(normalizer, "normalizers");
  for (const json* stage : all) {
    if (stage->at("type") != "NFC") refuse("normalizer", *stage);
  }
  return !all.empty();
}

void check_decoder(const json& decoder) {
  if (decoder.is_null()) fail("a tokenizer without a decoder is not supported");
  if (decoder.at("type") != "ByteLevel") refuse("decoder", decoder);
}

void read_post_processor(const json& post_processor, TokenizerDefinition& definition) {
  bool has_template = false;
  for (const json* stage : stages(post_processor, "processors")) {
    if (stage->at("type") == "ByteLevel") continue;  // it only moves offsets
    if (stage->at("type") != "TemplateProcessing" || std::exchange(has_template, true))
      refuse("post-processor", *stage);
    int sequences = 0;
    for (const json& piece : stage->at("single")) {
      if (piece.contains("Sequence")) {
        ++sequences;
        continue;
      }
      for (const json& id : stage->at("special_tokens").at(string_of(piece.at("SpecialToken").at("id"))).at("ids")) {
        (sequences == 0 ? definition.prefix : definition.suffix).push_back(read_token_id(id));
      }
    }
    if (sequences != 1) fail("a TemplateProcessing that holds the text {} times is not supported", sequences);
  }
}

// Gathers the added tokens of all files. `tokenizers` numbers them itself, in order, whatever ids the files give.
class AddedTokenList {
 public:
  AddedTokenList(const Vocabulary& vocab, TokenizerDefinition& definition)
      : vocab_(vocab), definition_(definition), next_id_(definition.base_vocab_size) {}

  // A later entry with the same text changes the flags.
  void add(const AddedToken& token) {
    if (token.text.empty()) fail("added token {} has no text", token.id);
    AddedToken& entry = find_or_add(token.text);
    if (entry.id != token.id) {
      fail("the added token {:?} has the id {}, but its place gives it {}; number added tokens without gaps",
           token.text, token.id, entry.id);
    }
    entry = token;
  }

  void add_special_if_absent(const std::string& text) {
    if (!text.empty() && !index_.contains(text)) find_or_add(text).special = true;
  }

  // Gives the tokens outside the vocabulary their texts. The decoder reads them as spelled bytes too, where it can.
  void finish() {
    std::string buffer;
    for (const AddedToken& token : definition_.added_tokens) {
      if (vocab_.find(definition_.bpe, token.text)) continue;
      const std::string text(token.normalized && definition_.nfc ? to_nfc(token.text, buffer) : token.text);
      definition_.bpe.set_text(token.id, spelled_bytes(text).value_or(text));
    }
  }

 private:
  AddedToken& find_or_add(const std::string& text) {
    std::vector<AddedToken>& tokens = definition_.added_tokens;
    const auto [place, is_new] = index_.try_emplace(text, tokens.size());
    if (!is_new) return tokens[place->second];
    if (const auto id = vocab_.find(definition_.bpe, text)) return tokens.emplace_back(text, *id);
    if (!definition_.bpe.text(next_id_).empty()) fail("two tokens have the id {}", next_id_);
    return tokens.emplace_back(text, next_id_++);
  }

  const Vocabulary& vocab_;
  TokenizerDefinition& definition_;
  TokenId next_id_;
  std::unordered_map<std::string, size_t> index_;
};

TokenizerDefinition read_definition(const json& file, Vocabulary& vocab, const TokenizerConfig& config) {
  // `truncation` and `padding` are not read: transformers turns both off unless a call asks for them.
  const json& model = file.at("model");
  TokenizerDefinition definition{.bpe = read_bpe(model, vocab),
                                 .base_vocab_size = static_cast<int>(vocab.size()),
                                 .nfc = read_nfc(member(file, "normalizer")),
                                 .splits = read_splits(member(file, "pre_tokenizer"), config)};
  check_decoder(member(file, "decoder"));
  read_post_processor(member(file, "post_processor"), definition);

  AddedTokenList added(vocab, definition);
  for (const json& entry : member(file, "added_tokens"))
    added.add(read_added_token(entry, read_token_id(entry.at("id"))));
  for (const AddedToken& token : config.added_tokens) added.add(token);
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (config.named_tokens.contains(name)) added.add_special_if_absent(config.named_tokens.at(name));
  }
  for (const auto& [name, text] : config.named_tokens) added.add_special_if_absent(text);
  for (const std::string& text : config.extra_special_tokens) added.add_special_if_absent(text);
  added.finish();
  if (config.named_tokens.contains("eos_token")) definition.eos_token = config.named_tokens.at("eos_token");
  return definition;
}

}  // namespace

TokenizerDefinition read_tokenizer_files(const std::filesystem::path& folder) {
  const TokenizerConfig config = read_tokenizer_config(folder);
  Vocabulary vocab;
  return interpret_json_file(
      folder / "tokenizer.json", [&](const json& file) { return read_definition(file, vocab, config); },
      std::bind_front(&Vocabulary::divert, &vocab));
}

}  // namespace dunlin
