#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/reply_rules.h"
#include "text/reply_syntax.h"

// The one form of a chat. Each protocol, and the terminal, translates into it.
namespace dunlin {

enum class Role { kRoot, kSystem, kUser, kAssistant, kTool };  // a developer message is a system message
enum class ThinkingMode { kEnabled, kDisabled, kAdaptive };

struct ToolCall {
  std::string id;
  std::string name;
  Json arguments;  // an object
};

// Something other than text, which the model cannot be shown.
struct Omission {
  std::string path;  // where it stands in the request
  bool is_pdf = false;
};

struct Message {
  Role role = Role::kUser;
  std::vector<std::string> texts;  // the parts of its content
  std::optional<std::string> name;
  std::optional<std::string> reasoning;
  std::vector<ToolCall> tool_calls;
  std::optional<std::string> tool_call_id;
  std::optional<Omission> first_omission;

  bool is_instruction() const { return role == Role::kRoot || role == Role::kSystem; }

  // Each leaves a note in the thing's place.
  void add_image(const std::string& path);
  void add_pdf(const std::string& path);
};

struct Conversation {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  ReplyRules rules;
  std::optional<ThinkingMode> thinking;
  Json template_variables = Json::object();
  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

// Throws an ApiError for an omission in the turn to be answered, a forced call of no tool, or a format for a reply
// that has begun. Logs other omissions.
void check_answerable(const Conversation& conversation);

}  // namespace dunlin
