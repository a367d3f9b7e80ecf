#pragma once

#include <memory>

#include "server/generation.h"
#include "server/http.h"
#include "server/request_json.h"

namespace dunlin {

// OpenAI's Responses API, without stored state. Throws an ApiError for a request that cannot be answered.
Generation read_responses_request(const Field& body, const ServedModel& model, std::shared_ptr<Responder> client);

}  // namespace dunlin
