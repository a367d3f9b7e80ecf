#include "server/openai_message.h"

#include <fmt/ranges.h>

#include <optional>
#include <utility>

#include "server/generation.h"
#include "server/request_json.h"
#include "text/utf8.h"

namespace dunlin {
namespace {

// The characters in a piece of arguments, as MiniMax's verifier of providers wants them. A call's last may have fewer.
constexpr size_t kLeastPiece = 5;
constexpr size_t kMostPiece = 200;

// Clients know it by either name.
std::string reasoning_fields(std::string_view text) {
  return fmt::format(R"("reasoning":{0},"reasoning_content":{0})", json_quoted(text));
}

// Ends inside the `function` object.
std::string call_head(std::string_view name) {
  return fmt::format(R"("id":"{}","type":"function","function":{{"name":{},)", random_id("call_"), json_quoted(name));
}

// The bytes of the first `count` characters, if there are that many.
std::optional<size_t> bytes_of_characters(std::string_view text, size_t count) {
  size_t end = 0;
  for (; count > 0; --count) {
    if (end == text.size()) return std::nullopt;
    next_char(text, end);
  }
  return end;
}

}  // namespace

std::string message_fields(const WholeReply& reply, bool empty_is_null) {
  std::string fields =
      R"("content":)" + (empty_is_null && reply.content().empty() ? "null" : json_quoted(reply.content()));
  if (!reply.reasoning().empty()) {
    fields += ',' + reasoning_fields(reply.reasoning());
  } else if (empty_is_null) {
    fields += R"(,"reasoning":null,"reasoning_content":null)";
  }
  std::vector<std::string> calls;
  for (const WholeReply::Call& call : reply.calls()) {
    calls.push_back(fmt::format(R"({{{}"arguments":{}}}}})", call_head(call.name), json_quoted(call.arguments)));
  }
  if (!calls.empty()) fields += fmt::format(R"(,"tool_calls":[{}])", fmt::join(calls, ","));
  return fields;
}

std::vector<std::string> StreamedMessage::add(std::span<const ReplyDelta> deltas) {
  using enum ReplyDelta::Kind;
  std::vector<std::string> chunks;
  for (const ReplyDelta& delta : deltas) {
    switch (delta.kind) {
      case kReasoning:
        chunks.push_back(reasoning_fields(delta.text));
        break;
      case kContent:
        chunks.push_back(R"("content":)" + json_quoted(delta.text));
        break;
      case kCallStart:
        ++call_index_;
        unsent_head_ = call_head(delta.text);
        break;
      case kArguments:
        unsent_arguments_ += delta.text;
        break;
      case kCallEnd:
        send_call(true, chunks);
        break;
      case kCallDropped:
        // Clients take no arguments for `{}`, and would run the call. So its head goes only with some.
        if (!std::exchange(unsent_head_, {}).empty()) --call_index_;
        unsent_arguments_.clear();
        break;
    }
  }
  send_call(false, chunks);
  return chunks;
}

void StreamedMessage::send_call(bool ended, std::vector<std::string>& chunks) {
  std::string_view rest = unsent_arguments_;
  while (bytes_of_characters(rest, ended ? 1 : kLeastPiece)) {
    const std::string_view piece = rest.substr(0, bytes_of_characters(rest, kMostPiece).value_or(rest.size()));
    const std::string head = unsent_head_.empty() ? R"("function":{)" : std::exchange(unsent_head_, {});
    chunks.push_back(
        fmt::format(R"("tool_calls":[{{"index":{},{}"arguments":{}}}}}])", call_index_, head, json_quoted(piece)));
    rest.remove_prefix(piece.size());
  }
  unsent_arguments_.erase(0, unsent_arguments_.size() - rest.size());
}

}  // namespace dunlin
