#pragma once

#include <ostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/reply_parser.h"
#include "text/utf8.h"

namespace dunlin {

// A reply's deltas, joined. It throws a logic_error at any that break the promises of reply_delta.h.
struct ParsedReply {
  struct Call {
    std::string name;
    std::string arguments;
    bool operator==(const Call&) const = default;
  };

  std::string reasoning;
  std::string content;
  std::vector<Call> calls;
  std::vector<Call> dropped;  // as far as they were sent

  bool operator==(const ParsedReply&) const = default;

  static ParsedReply join(const std::vector<ReplyDelta>& deltas) {
    using enum ReplyDelta::Kind;
    const auto require = [](bool holds, const char* promise) {
      if (!holds) throw std::logic_error(promise);
    };
    ParsedReply reply;
    Call call;
    for (const auto& [kind, text] : deltas) {
      require(valid_utf8_prefix(text) == text.size(), "text is UTF-8");
      require(text.empty() == (kind == kCallEnd), "only a call's end is empty");
      require(kind == kCallDropped || call.name.empty() != (kind == kArguments || kind == kCallEnd), "calls nest");
      if (kind == kReasoning) reply.reasoning += text;
      if (kind == kContent) reply.content += text;
      if (kind == kCallStart) call.name = text;
      if (kind == kArguments) call.arguments += text;
      if (kind != kCallEnd && kind != kCallDropped) continue;
      const bool is_object = call.arguments.starts_with('{') && Json::accept(call.arguments);
      require(is_object == (kind == kCallEnd), "arguments are a JSON object exactly if the call ends");
      (kind == kCallEnd ? reply.calls : reply.dropped).push_back(std::exchange(call, {}));
    }
    require(call.name.empty(), "every call ends or is dropped");
    return reply;
  }

  // `next_length` gives the length of each piece in turn.
  template <class Lengths>
  static ParsedReply parse(const ReplySyntax& syntax, std::string_view text, Lengths next_length) {
    ReplyParser parser(syntax);
    std::vector<ReplyDelta> deltas;
    while (!text.empty()) {
      const std::string_view piece = text.substr(0, next_length());
      parser.push(piece, deltas);
      text.remove_prefix(piece.size());
    }
    parser.finish(deltas);
    return join(deltas);
  }

  static ParsedReply whole(const ReplySyntax& syntax, std::string_view text) {
    return parse(syntax, text, [] { return std::string_view::npos; });
  }

  // Throws a logic_error unless the result is the same whole, byte by byte, and cut in two at every place.
  static ParsedReply however_cut(const ReplySyntax& syntax, std::string_view text) {
    ParsedReply reply = whole(syntax, text);
    if (parse(syntax, text, [] { return 1; }) != reply) throw std::logic_error("differs byte by byte");
    for (size_t cut = 1; cut < text.size(); ++cut) {
      if (parse(syntax, text, [length = cut]() mutable { return std::exchange(length, std::string::npos); }) != reply) {
        throw std::logic_error("differs when cut at " + std::to_string(cut));
      }
    }
    return reply;
  }
};

inline std::ostream& operator<<(std::ostream& out, const ParsedReply::Call& call) {
  return out << call.name << '(' << call.arguments << ')';
}

inline std::ostream& operator<<(std::ostream& out, const ParsedReply& reply) {
  out << "reasoning '" << reply.reasoning << "', content '" << reply.content << "'";
  for (const ParsedReply::Call& call : reply.calls) out << ", " << call;
  for (const ParsedReply::Call& call : reply.dropped) out << ", dropped " << call;
  return out;
}

inline std::string repeated(std::string_view text, size_t count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

// Tests write M3's marker as §.
inline std::string with_markers(std::string_view text) {
  constexpr std::string_view kSign = "§";
  std::string marked;
  for (size_t at = 0; (at = text.find(kSign)) != std::string_view::npos; text.remove_prefix(at + kSign.size())) {
    marked.append(text.substr(0, at)).append(kM3Marker);
  }
  return marked.append(text);
}

// Of a model that has one tool, `f`.
inline ReplySyntax syntax_of(Markup markup, ReplyStart start, const Json& parameters = {}) {
  const std::vector<Tool> tools = {{.name = "f", .parameters = parameters}};
  return {markup, markup, start, std::make_shared<const std::vector<Tool>>(tools)};
}

}  // namespace dunlin
