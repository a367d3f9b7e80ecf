#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/api_error.h"
#include "server/reply.h"
#include "server/served_model.h"

namespace dunlin {

// Sends one reply to its client, in one protocol's words. Calls never overlap.
class AnswerWriter {
 public:
  virtual ~AnswerWriter() = default;

  // The request is accepted. Until this, it can still be refused with a status.
  virtual void begin() = 0;
  virtual void add(std::span<ReplyEvent> events, bool last) = 0;

  // Comes in place of all that when the prompt does not fit. False leaves the refusal to a status.
  virtual bool report_overflow(const ContextOverflow&) { return false; }
};

// What each protocol reads a request into.
struct Generation {
  std::vector<std::vector<TokenId>> prompts;
  ReplyOptions options;
  std::shared_ptr<AnswerWriter> writer;
  bool is_bulky = false;  // too much to write on the event loop
};

// `prefix` and 32 random hexadecimal digits.
std::string random_id(std::string_view prefix);

}  // namespace dunlin
