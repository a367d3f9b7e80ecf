#pragma once

#include <string>
#include <vector>

#include "server/request_json.h"
#include "server/served_model.h"

// Reads OpenAI's requests, with vLLM's additions. Everything here throws an Error for a bad one.
namespace dunlin {

// What a request says about the form of its answer.
struct AnswerShape {
  bool chat = false;
  bool stream = false;
  bool final_usage = false;
  bool continuous_usage = false;
  int logprobs = kNoLogprobs;
  int prompt_logprobs = kNoLogprobs;
  bool reasoning = true;
  bool echo = false;
  bool token_ids = false;
  bool tokens_as_ids = false;
};

struct CompletionRequest {
  std::vector<std::vector<TokenId>> prompts;
  std::vector<std::string> echoed;  // with shape.echo, each prompt's text
  ReplyOptions options;
  AnswerShape shape;
};

CompletionRequest read_completion_request(const Field& body, const ServedModel& model);
CompletionRequest read_chat_request(const Field& body, const ServedModel& model);

// The tokens of the body's `prompt` or `messages`.
std::vector<TokenId> read_tokenize_request(const Field& body, const ServedModel& model);

}  // namespace dunlin
