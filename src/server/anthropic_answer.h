#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "server/api_error.h"
#include "server/generation.h"
#include "server/http.h"

// What the Messages API sends back.
namespace dunlin {

struct MessageShape {
  std::string model;
  bool stream = false;
  bool omits_thinking = false;  // the reasoning then travels in its block's signature
  size_t input_tokens = 0;
};

std::shared_ptr<AnswerWriter> message_writer(MessageShape shape, std::shared_ptr<Responder> client);

HttpResponse anthropic_error(const ApiError& error);

}  // namespace dunlin
