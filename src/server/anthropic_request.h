#pragma once

#include <cstddef>
#include <memory>

#include "server/generation.h"
#include "server/http.h"
#include "server/request_json.h"
#include "server/served_model.h"

// Anthropic's Messages API. Everything here throws an Error for a bad request.
namespace dunlin {

Generation read_messages_request(const Field& body, const ServedModel& model, std::shared_ptr<Responder> client);

// The size of the prompt, even if it could not be answered.
size_t count_message_tokens(const Field& body, const ServedModel& model);

}  // namespace dunlin
