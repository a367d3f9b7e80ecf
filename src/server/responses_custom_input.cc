#include "server/responses_custom_input.h"

#include <cctype>

#include "base/json.h"

namespace dunlin {
namespace {

// Of the character or escape that starts a JSON string's `text`, as far as `text` shows. A surrogate pair is one.
size_t unit_size(std::string_view text) {
  if (!text.starts_with('\\')) return 1;
  if (!text.starts_with("\\u")) return 2;
  const bool starts_pair = text.size() > 3 && (text[2] == 'd' || text[2] == 'D') &&
                           std::string_view("89abAB").find(text[3]) != std::string_view::npos;
  return starts_pair ? 12 : 6;
}

}  // namespace

std::string CustomInput::push(std::string_view arguments) {
  arguments_ += arguments;
  match_opening();
  return phase_ == Phase::kInside ? decode_string() : std::string();
}

void CustomInput::match_opening() {
  static const std::string opening = std::string("{\"") + kCustomParameter + "\":\"";
  while (phase_ == Phase::kOpening && position_ < arguments_.size()) {
    const char next = arguments_[position_++];
    if (next == opening[matched_]) {
      if (++matched_ == opening.size()) phase_ = Phase::kInside;
    } else if (std::isspace(static_cast<unsigned char>(next)) == 0) {
      phase_ = Phase::kUnexpected;
    }
  }
}

std::string CustomInput::decode_string() {
  const size_t start = position_;
  for (std::string_view rest = std::string_view(arguments_).substr(start); !rest.empty();) {
    if (rest.front() == '"') phase_ = Phase::kClosed;
    const size_t size = unit_size(rest);
    if (phase_ == Phase::kClosed || size > rest.size()) break;
    rest.remove_prefix(size);
    position_ += size;
  }
  // Where this is not JSON, the parser drops the call.
  const Json text = Json::parse('"' + arguments_.substr(start, position_ - start) + '"', nullptr, false);
  return text.is_string() ? text.get<std::string>() : std::string();
}

std::string CustomInput::finish() const {
  if (phase_ == Phase::kClosed) return {};
  const auto arguments = nlohmann::json::parse(arguments_, nullptr, false);
  const auto input = arguments.find(kCustomParameter);
  return input != arguments.end() && input->is_string() ? input->get<std::string>() : arguments_;
}

}  // namespace dunlin
