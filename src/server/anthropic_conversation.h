#pragma once

#include <string_view>
#include <vector>

#include "server/conversation.h"
#include "server/request_json.h"

namespace dunlin {

// A thinking block's signature is this, and then the reasoning if the block itself omits it. Nothing is signed.
constexpr std::string_view kSignaturePrefix = "dunlin:";

struct AnthropicConversation {
  Conversation conversation;
  std::vector<Tool> callable_tools;  // the conversation's own, as its messages have added to them or withdrawn them
};

// The fields of a Messages request that make the prompt and the reply's rules. Throws an ApiError for a bad one.
AnthropicConversation read_anthropic_conversation(const Field& body);

}  // namespace dunlin
