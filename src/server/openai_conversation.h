#pragma once

#include <string_view>

#include "server/conversation.h"
#include "server/request_json.h"

namespace dunlin {

// The messages, tools and thinking mode of an OpenAI chat request. Throws an ApiError for a bad one.
Conversation read_conversation(const Field& body);

// For what is known but not built. `when` narrows it: "above `n`".
[[noreturn]] void refuse_unbuilt(const Field& field, std::string_view when = {});

}  // namespace dunlin
