#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

// The one form of a chat. Each protocol, and the terminal, translates into it.
namespace dunlin {

enum class Role { kRoot, kSystem, kUser, kAssistant, kTool };  // a developer message is a system message
enum class ThinkingMode { kEnabled, kDisabled, kAdaptive };

struct ToolCall {
  std::string id;
  std::string name;
  Json arguments;  // an object
};

struct Message {
  Role role = Role::kUser;
  std::vector<std::string> texts;  // the parts of its content
  std::optional<std::string> name;
  std::optional<std::string> reasoning;
  std::vector<ToolCall> tool_calls;
  std::optional<std::string> tool_call_id;
};

struct Tool {
  std::string name;
  std::optional<std::string> description;
  Json parameters;  // a JSON schema, or null
  std::optional<bool> strict;
};

struct Conversation {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  bool forbid_tool_calls = false;
  std::optional<ThinkingMode> thinking;
  Json template_variables = Json::object();
  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

// A chat template, and what it must be given so that no part of a conversation is lost. Safe from any thread.
class ChatFormat {
 public:
  ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer);

  // Throws an Error if the template refuses the conversation or cannot show its tools.
  std::string render(Conversation conversation) const;

  // The token that every tool call starts with, where the model has one.
  std::optional<TokenId> tool_marker() const { return tool_marker_; }

 private:
  std::string join_texts(std::vector<std::string>& texts) const;
  std::vector<Message> arrange(std::vector<Message> messages) const;
  Json to_json(Message& message) const;

  ChatTemplate template_;
  std::optional<TokenId> tool_marker_;
  bool has_think_tags_;
  bool knows_root_;
  bool shows_later_system_;
  bool shows_tools_;
  bool joins_parts_;
};

}  // namespace dunlin
