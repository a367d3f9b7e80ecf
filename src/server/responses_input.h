#pragma once

#include <vector>

#include "server/conversation.h"
#include "server/request_json.h"
#include "server/responses_tools.h"

namespace dunlin {

// The body's `instructions` and `input`. Items that declare tools go to `tools`.
std::vector<Message> read_input(const Field& body, ResponsesTools& tools);

}  // namespace dunlin
