#include "text/tokenizer_config.h"

#include <algorithm>

namespace dunlin {
namespace {

using nlohmann::json;

constexpr int64_t kMaxTokenIds = 1 << 24;

// A token is named by its text, or by an object that holds it.
std::string token_text(const json& token) { return token.is_object() ? token.at("content") : token; }

void read_special_tokens(const json& document, TokenizerConfig& config) {
  for (const auto& [key, value] : document.items()) {
    if (key.ends_with("_token") && (value.is_string() || value.contains("content"))) {
      config.named_tokens[key] = token_text(value);
    } else if (key == "additional_special_tokens" || key == "extra_special_tokens") {
      for (const auto& [name, token] : value.items()) {
        if (value.is_object()) config.named_tokens[name] = token_text(token);
        config.extra_special_tokens.push_back(token_text(token));
      }
    }
  }
}

void read_settings(const json& document, TokenizerConfig& config) {
  if (member(document, "split_special_tokens") == true) fail("split_special_tokens is not supported");
  if (const json& name = member(document, "tokenizer_class"); !name.is_null()) config.tokenizer_class = name;
  for (const auto& [id, entry] : member(document, "added_tokens_decoder").items()) {
    config.added_tokens.push_back(read_added_token(entry, read_token_id(json::parse(id))));
  }
  std::ranges::sort(config.added_tokens, {}, &AddedToken::id);
  config.chat_templates = read_chat_templates(document);
  read_special_tokens(document, config);
}

}  // namespace

const json& member(const json& object, const char* key) {
  static const json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

json parse_object(const std::string& text, const json::parser_callback_t& filter) {
  json document = json::parse(text, filter);
  if (!document.is_object()) fail("the file must hold a JSON object");
  return document;
}

TokenId read_token_id(const json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= kMaxTokenIds) {
    fail("a token id must be a whole number below {}, not {}", kMaxTokenIds,
         id.is_number() ? id.dump() : id.type_name());
  }
  return id;
}

AddedToken read_added_token(const json& entry, TokenId id) {
  const bool special = entry.value("special", false);
  return {.text = entry.at("content"),
          .id = id,
          .special = special,
          .normalized = entry.value("normalized", !special),
          .single_word = entry.value("single_word", false),
          .lstrip = entry.value("lstrip", false),
          .rstrip = entry.value("rstrip", false)};
}

std::map<std::string, std::string> read_chat_templates(const json& config) {
  const json& entry = member(config, "chat_template");
  if (entry.is_string()) return {{"default", entry.get<std::string>()}};
  std::map<std::string, std::string> templates;
  for (const json& named : entry) templates[named.at("name")] = named.at("template");
  return templates;
}

TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder) {
  TokenizerConfig config;
  if (const auto path = folder / "tokenizer_config.json"; exists(path)) {
    interpret_json_file(path, [&](const json& document) { read_settings(document, config); });
  }
  // transformers reads this file only for a config from before added_tokens_decoder.
  if (const auto path = folder / "special_tokens_map.json"; config.added_tokens.empty() && exists(path)) {
    interpret_json_file(path, [&](const json& document) { read_special_tokens(document, config); });
  }
  return config;
}

}  // namespace dunlin
