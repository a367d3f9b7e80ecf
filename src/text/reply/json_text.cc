#include "text/reply/json_text.h"

#include <algorithm>

#include "base/json.h"
#include "text/reply/scan.h"

namespace dunlin::reply {
namespace {

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

}  // namespace

bool JsonScanner::push(char byte) {
  state_ = next(byte);
  return !failed();
}

JsonScanner::State JsonScanner::next(char byte) {
  using enum State;
  switch (state_) {
    case kFirstItem:
      if (byte == ']') return end_value(byte);
      [[fallthrough]];
    case kValue:
      return is_blank(byte) ? state_ : start_value(byte);
    case kFirstKey:
      if (byte == '}') return end_value(byte);
      [[fallthrough]];
    case kKey:
      in_key_ = byte == '"';
      return in_key_ ? kString : is_blank(byte) ? state_ : kFailed;
    case kColon:
      in_key_ = false;
      return byte == ':' ? kValue : is_blank(byte) ? kColon : kFailed;
    case kString:
      if (byte == '"') return in_key_ ? kColon : kAfterValue;
      return byte == '\\' ? kEscape : static_cast<uint8_t>(byte) < ' ' ? kFailed : kString;
    case kEscape:
      return kString;
    case kLiteral:
      if (byte != literal_[0]) return kFailed;
      literal_.remove_prefix(1);
      return literal_.empty() ? kAfterValue : kLiteral;
    case kNumber:
      if (is_digit(byte) || std::string_view("+-.eE").find(byte) != std::string_view::npos) return kNumber;
      [[fallthrough]];
    case kAfterValue:
      return end_value(byte);
    case kFailed:
      break;
  }
  return kFailed;
}

JsonScanner::State JsonScanner::start_value(char byte) {
  if (byte == '"') return State::kString;
  if (byte == '-' || is_digit(byte)) return State::kNumber;
  if ((byte == '[' || byte == '{') && depth() < max_depth_) {
    closers_ += byte == '[' ? ']' : '}';
    return byte == '[' ? State::kFirstItem : State::kFirstKey;
  }
  for (const std::string_view literal : {"true", "false", "null"}) {
    if (byte != literal[0]) continue;
    literal_ = literal.substr(1);
    return State::kLiteral;
  }
  return State::kFailed;
}

JsonScanner::State JsonScanner::end_value(char byte) {
  if (is_blank(byte)) return State::kAfterValue;
  if (closers_.empty()) return State::kFailed;
  if (byte == ',') return closers_.back() == ']' ? State::kValue : State::kKey;
  if (byte != closers_.back()) return State::kFailed;
  closers_.pop_back();
  return State::kAfterValue;
}

bool is_json(std::string_view text, size_t max_depth) {
  // The library alone would take any depth, skip a byte order mark, and stop at a NUL.
  JsonScanner scanner(max_depth);
  return std::ranges::all_of(text, [&](char byte) { return scanner.push(byte); }) && Json::accept(text);
}

std::optional<std::string> json_string_value(std::string_view text) {
  if (!skip_blanks(text).starts_with('"')) return std::nullopt;
  const Json value = Json::parse(text, nullptr, false);
  if (!value.is_string()) return std::nullopt;
  return value.get<std::string>();
}

std::string json_escaped(std::string_view text) {
  const auto needs_escape = [](char byte) { return byte == '"' || byte == '\\' || static_cast<uint8_t>(byte) < ' '; };
  if (std::ranges::none_of(text, needs_escape)) return std::string(text);
  const std::string quoted = Json(text).dump();
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace dunlin::reply
