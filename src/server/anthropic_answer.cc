#include "server/anthropic_answer.h"

#include <fmt/ranges.h>

#include <optional>
#include <utility>

#include "base/log.h"
#include "server/anthropic_conversation.h"
#include "server/request_json.h"

namespace dunlin {
namespace {

using Kind = ReplyDelta::Kind;

// `fields` is empty, or starts with a comma.
std::string sse(std::string_view type, std::string_view fields = {}) {
  return fmt::format("event: {0}\ndata: {{\"type\":\"{0}\"{1}}}\n\n", type, fields);
}

std::string_view error_type(int status) {
  if (status >= 500) return "api_error";
  return status == 401 ? "authentication_error" : "invalid_request_error";
}

std::string error_field(int status, std::string_view message) {
  return fmt::format(R"(,"error":{{"type":"{}","message":{}}})", error_type(status), json_quoted(message));
}

std::string thinking_block(std::string_view text, std::string_view signature) {
  return fmt::format(R"({{"type":"thinking","thinking":{},"signature":{}}})", json_quoted(text),
                     json_quoted(signature));
}

std::string text_block(std::string_view text) {
  return fmt::format(R"({{"type":"text","text":{}}})", json_quoted(text));
}

std::string call_block(std::string_view name, std::string_view input) {
  return fmt::format(R"({{"type":"tool_use","id":"{}","name":{},"input":{}}})", random_id("toolu_"), json_quoted(name),
                     input);
}

// Cuts a reply's deltas into content blocks, which its subclasses send.
class MessageWriter : public AnswerWriter {
 public:
  MessageWriter(MessageShape shape, std::shared_ptr<Responder> client)
      : shape_(std::move(shape)), client_(std::move(client)) {}

  void add(std::span<ReplyEvent> events, bool) final;

 protected:
  // A block's kind is that of its pieces: reasoning, content or arguments.
  virtual void open_block(Kind kind, std::string_view call_name) = 0;
  virtual void extend_block(Kind kind, std::string_view piece) = 0;
  virtual void close_block(Kind kind, std::string_view signature) = 0;
  virtual void abandon_call(std::string_view why) = 0;
  virtual void flush() {}
  virtual void finish(const ReplyEvent& event) = 0;
  virtual void fail(const std::string& message) = 0;

  Responder& client() const { return *client_; }
  std::string stop_fields(const ReplyEvent& event) const;
  std::string usage() const;
  std::string message(std::string_view blocks, std::string_view stop) const;

 private:
  void add_delta(const ReplyDelta& delta);
  void close();

  const MessageShape shape_;
  const std::shared_ptr<Responder> client_;
  std::optional<Kind> open_;
  std::string call_name_;
  std::string signature_{kSignaturePrefix};
  bool has_called_ = false;
  size_t output_tokens_ = 0;
  size_t thinking_tokens_ = 0;
};

void MessageWriter::add(std::span<ReplyEvent> events, bool) {
  for (const ReplyEvent& event : events) {
    if (event.finish == FinishReason::kError) {
      log::error("A request failed: {}", event.error);
      return fail(event.error);
    }
    output_tokens_ += event.tokens.size();
    thinking_tokens_ += event.reasoning_tokens;
    for (const ReplyDelta& delta : event.deltas) add_delta(delta);
    if (event.finish) {
      close();
      return finish(event);
    }
  }
  flush();
}

void MessageWriter::add_delta(const ReplyDelta& delta) {
  switch (delta.kind) {
    case Kind::kCallStart:  // Its block opens only with some arguments, as clients would take none for `{}`.
      close();
      call_name_ = delta.text;
      break;
    case Kind::kCallEnd:
      close();
      has_called_ = true;
      break;
    case Kind::kCallDropped:
      if (open_ != Kind::kArguments) break;
      open_.reset();
      abandon_call(delta.text);
      break;
    case Kind::kReasoning:
    case Kind::kContent:
    case Kind::kArguments:
      if (open_ != delta.kind) {
        close();
        open_ = delta.kind;
        open_block(delta.kind, call_name_);
      }
      if (delta.kind == Kind::kReasoning && shape_.omits_thinking) {
        signature_ += delta.text;
      } else {
        extend_block(delta.kind, delta.text);
      }
      break;
  }
}

void MessageWriter::close() {
  if (const auto kind = std::exchange(open_, std::nullopt)) close_block(*kind, signature_);
  signature_.resize(kSignaturePrefix.size());
}

std::string MessageWriter::stop_fields(const ReplyEvent& event) const {
  const char* reason = has_called_ ? "tool_use" : "end_turn";
  if (event.stop_string) reason = "stop_sequence";
  if (event.finish == FinishReason::kLength) reason = "max_tokens";
  return fmt::format(R"("stop_reason":"{}","stop_sequence":{})", reason,
                     event.stop_string ? json_quoted(*event.stop_string) : "null");
}

// No prompt is served from a cache yet. What is must be taken out of `input_tokens`.
std::string MessageWriter::usage() const {
  return fmt::format(R"("usage":{{"input_tokens":{},"cache_creation_input_tokens":0,"cache_read_input_tokens":0,)"
                     R"("output_tokens":{},"output_tokens_details":{{"thinking_tokens":{}}}}})",
                     shape_.input_tokens, output_tokens_, thinking_tokens_);
}

std::string MessageWriter::message(std::string_view blocks, std::string_view stop) const {
  return fmt::format(R"({{"id":"{}","type":"message","role":"assistant","model":{},"content":[{}],{},{}}})",
                     random_id("msg_"), json_quoted(shape_.model), blocks, stop, usage());
}

class WholeMessage final : public MessageWriter {
 public:
  using MessageWriter::MessageWriter;

  void begin() override {}

 private:
  void open_block(Kind, std::string_view call_name) override {
    call_name_ = call_name;
    text_.clear();
  }

  void extend_block(Kind, std::string_view piece) override { text_ += piece; }

  void close_block(Kind kind, std::string_view signature) override {
    blocks_.push_back(kind == Kind::kReasoning ? thinking_block(text_, signature)
                      : kind == Kind::kContent ? text_block(text_)
                                               : call_block(call_name_, text_));
  }

  void abandon_call(std::string_view) override {}

  void finish(const ReplyEvent& event) override {
    client().respond({.body = message(fmt::to_string(fmt::join(blocks_, ",")), stop_fields(event))});
  }

  void fail(const std::string& message) override { client().respond(anthropic_error(ApiError(500, message))); }

  std::vector<std::string> blocks_;
  std::string call_name_;
  std::string text_;
};

class MessageStream final : public MessageWriter {
 public:
  using MessageWriter::MessageWriter;

  void begin() override {
    client().stream(sse("message_start", R"(,"message":)" + message("", R"("stop_reason":null,"stop_sequence":null)")),
                    false);
    client().fill_silence(sse("ping"));
  }

 private:
  void open_block(Kind kind, std::string_view call_name) override {
    const std::string block = kind == Kind::kReasoning ? thinking_block("", "")
                              : kind == Kind::kContent ? text_block("")
                                                       : call_block(call_name, "{}");
    unsent_ += sse("content_block_start", fmt::format(R"(,"index":{},"content_block":{})", ++index_, block));
  }

  void extend_block(Kind kind, std::string_view piece) override {
    if (kind == Kind::kReasoning) return send_delta("thinking_delta", "thinking", piece);
    if (kind == Kind::kContent) return send_delta("text_delta", "text", piece);
    send_delta("input_json_delta", "partial_json", piece);
  }

  void close_block(Kind kind, std::string_view signature) override {
    if (kind == Kind::kReasoning) send_delta("signature_delta", "signature", signature);
    unsent_ += sse("content_block_stop", fmt::format(R"(,"index":{})", index_));
  }

  // The block never stops, so Claude Code forgets it.
  void abandon_call(std::string_view why) override { why_abandoned_ = why; }

  void flush() override {
    if (!unsent_.empty()) client().stream(std::exchange(unsent_, {}), false);
  }

  // Anthropic's libraries complete a call's partial JSON by themselves. Only the stop reason or an error warns of that.
  void finish(const ReplyEvent& event) override {
    if (why_abandoned_ && event.finish != FinishReason::kLength && !event.stop_string) {
      return fail("The model left a tool call unfinished, which must not be run: " + *why_abandoned_);
    }
    unsent_ += sse("message_delta", fmt::format(R"(,"delta":{{{}}},{})", stop_fields(event), usage()));
    client().stream(unsent_ + sse("message_stop"), true);
  }

  void fail(const std::string& message) override {
    client().stream(unsent_ + sse("error", error_field(500, message)), true);
  }

  void send_delta(std::string_view type, std::string_view field, std::string_view text) {
    unsent_ += sse("content_block_delta", fmt::format(R"(,"index":{},"delta":{{"type":"{}","{}":{}}})", index_, type,
                                                      field, json_quoted(text)));
  }

  int index_ = -1;
  std::string unsent_;
  std::optional<std::string> why_abandoned_;
};

}  // namespace

std::shared_ptr<AnswerWriter> message_writer(MessageShape shape, std::shared_ptr<Responder> client) {
  if (shape.stream) return std::make_shared<MessageStream>(std::move(shape), std::move(client));
  return std::make_shared<WholeMessage>(std::move(shape), std::move(client));
}

HttpResponse anthropic_error(const ApiError& error) {
  std::string message = error.what();
  if (const auto* overflow = dynamic_cast<const ContextOverflow*>(&error)) {
    // Claude Code compacts on these words, and reads from the numbers by how much.
    message = fmt::format("prompt is too long: {} tokens > {} maximum", overflow->needed(), overflow->limit());
  }
  return {error.status(), fmt::format(R"({{"type":"error"{}}})", error_field(error.status(), message))};
}

}  // namespace dunlin
