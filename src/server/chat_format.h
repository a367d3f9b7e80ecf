#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/conversation.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace dunlin {

// What the server's options say about chats.
struct ChatSettings {
  std::optional<Markup> reasoning;  // unset: the model's own
  std::optional<Markup> calls;
  std::optional<ThinkingMode> thinking;  // this and the variables yield to a request's
  Json template_variables = Json::object();
};

struct ChatPrompt {
  std::string text;
  ReplySyntax syntax;  // of the reply to it
};

// A chat template, and what it must be given so that no part of a conversation is lost. Safe from any thread.
class ChatFormat {
 public:
  ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer, ChatSettings settings = {});

  // Throws an Error if the template refuses the conversation or cannot show its tools.
  ChatPrompt render(Conversation conversation) const;

  Markup reasoning_markup() const { return settings_.reasoning.value_or(own_reasoning_); }
  Markup call_markup() const { return settings_.calls.value_or(own_calls_); }

  // M3 spells <filename> and the like, in prose too, with special tokens.
  bool has_special_tags() const { return own_calls_ == Markup::kMiniMaxM3; }

  // False where calls would come back as content, and nobody asked for that.
  bool understands_calls() const { return settings_.calls || own_calls_ != Markup::kNone; }

 private:
  std::string join_texts(std::vector<std::string>& texts) const;
  std::vector<Message> arrange(std::vector<Message> messages) const;
  Json to_json(Message& message) const;
  Json template_variables(Conversation& conversation) const;
  ReplyStart reply_start(std::string_view prompt, bool continues_message) const;

  ChatTemplate template_;
  ChatSettings settings_;
  Markup own_reasoning_;
  Markup own_calls_;
  bool knows_root_;
  bool shows_later_system_;
  bool shows_tools_;
  bool joins_parts_;
};

}  // namespace dunlin
