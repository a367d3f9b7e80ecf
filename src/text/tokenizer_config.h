#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "text/added_tokens.h"

namespace dunlin {

// tokenizer_config.json, and for older models special_tokens_map.json. Either may be absent.
struct TokenizerConfig {
  std::string tokenizer_class;
  std::vector<AddedToken> added_tokens;             // by rising id
  std::map<std::string, std::string> named_tokens;  // "eos_token" and the like
  std::vector<std::string> extra_special_tokens;
  std::map<std::string, std::string> chat_templates;  // by name; a lone one is "default"
};

TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder);

// The `chat_template` of a config: absent, one template, or a list of named ones.
std::map<std::string, std::string> read_chat_templates(const nlohmann::json& config);

AddedToken read_added_token(const nlohmann::json& entry, TokenId id);

// An id small enough to index a table with.
TokenId read_token_id(const nlohmann::json& id);

// A member, or null if there is none.
const nlohmann::json& member(const nlohmann::json& object, const char* key);

// `filter` may leave parts out of the document.
nlohmann::json parse_object(const std::string& text, const nlohmann::json::parser_callback_t& filter);

// Calls `read` with the file's JSON, and names the file in any error.
template <class Read>
auto interpret_json_file(const std::filesystem::path& path, Read read,
                         const nlohmann::json::parser_callback_t& filter = nullptr) {
  const std::string text = read_text_file(path);
  try {
    const nlohmann::json document = parse_object(text, filter);
    return read(document);
  } catch (const nlohmann::json::exception& error) {
    fail("{} is malformed: {}", path.string(), error.what());
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace dunlin
