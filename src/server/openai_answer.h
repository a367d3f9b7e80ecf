#pragma once

#include <memory>

#include "server/api_error.h"
#include "server/generation.h"
#include "server/http.h"
#include "server/openai_request.h"

namespace dunlin {

HttpResponse openai_error(const ApiError& error);

// Its writer gives a completion or a chat completion, streamed or whole.
Generation openai_generation(CompletionRequest request, const ServedModel& model, std::shared_ptr<Responder> client);

}  // namespace dunlin
