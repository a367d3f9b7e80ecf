#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/api_error.h"
#include "server/http.h"
#include "server/openai_logprobs.h"
#include "server/openai_request.h"

namespace dunlin {

HttpResponse openai_error(const ApiError& error);

// Writes a reply's events as a completion or a chat completion, streamed or whole.
class OpenAiAnswer {
 public:
  OpenAiAnswer(CompletionRequest request, const ServedModel& model, std::shared_ptr<Responder> client);

  const CompletionRequest& request() const { return request_; }

  void add(std::span<ReplyEvent> events, bool last);

 private:
  struct Choice {
    ReplyEvent unsent;  // all of it, unless streamed
    bool started = false;
    size_t generated = 0;
    size_t text_offset = 0;
  };

  size_t prompt_of(int choice) const { return choice / request_.options.choices; }
  void keep(ReplyEvent& event);
  void send_error(const std::string& message, std::string events);
  std::string chat_content(const Choice& choice) const;
  std::string completion_content(Choice& choice) const;
  std::string prompt_fields(const Choice& choice) const;
  std::string choice_json(Choice& choice) const;
  std::string take_chunk(Choice& choice);
  std::string envelope(std::string_view choices, std::string_view fields) const;
  std::string total_usage() const;
  std::string whole_answer();

  const CompletionRequest request_;
  const AnswerShape& shape_ = request_.shape;
  const LogprobWriter logprobs_;
  const bool shows_token_ids_;
  const std::string head_;
  const std::shared_ptr<Responder> client_;
  std::vector<Choice> choices_;
};

}  // namespace dunlin
