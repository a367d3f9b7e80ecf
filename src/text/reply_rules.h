#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dunlin {

// The form that a reply's content must have.
struct ContentFormat {
  enum class Kind : uint8_t { kFree, kJsonObject, kJsonSchema, kRegex, kChoice, kEbnf, kStructuralTag };

  Kind kind = Kind::kFree;
  std::string source;  // the schema, pattern, grammar or tag
  std::vector<std::string> choices;
};

enum class ToolChoice : uint8_t { kAuto, kNone, kRequired };

// What a request demands of its reply, beside the schemas of strict tools.
struct ReplyRules {
  ContentFormat content;
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::optional<std::string> only_tool;  // with kRequired
  bool parallel_calls = true;
  std::optional<int> thinking_budget;  // tokens of reasoning, after which it is closed
};

}  // namespace dunlin
