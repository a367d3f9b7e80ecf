#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "server/generation.h"
#include "server/http.h"
#include "server/responses_tools.h"

namespace dunlin {

// What a response takes from its request.
struct ResponseShape {
  std::string model;
  bool stream = false;
  std::string settings;  // JSON members
  size_t input_tokens = 0;
  ResponsesTools tools;
};

// Gives a response, or its stream of events.
std::shared_ptr<AnswerWriter> responses_writer(ResponseShape shape, std::shared_ptr<Responder> client);

}  // namespace dunlin
