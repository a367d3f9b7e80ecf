#pragma once

#include "server/conversation.h"
#include "server/request_json.h"

namespace dunlin {

// The messages, tools and thinking mode of an OpenAI chat request. Throws an ApiError for a bad one.
Conversation read_conversation(const Field& body);

// Its response_format or structured_outputs, which a completion may have too.
ContentFormat read_content_format(const Field& body);

}  // namespace dunlin
