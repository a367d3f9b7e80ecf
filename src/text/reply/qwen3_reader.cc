// Qwen3's tool blocks: <tool_call>, a JSON object with a name and arguments, </tool_call>.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "text/reply/block_reader.h"
#include "text/reply/json_text.h"
#include "text/reply/scan.h"

namespace dunlin::reply {
namespace {

constexpr std::string_view kOpenTag = "<tool_call>";
constexpr std::string_view kCloseTag = "</tool_call>";

// One call's object. Arguments that follow the name are passed on as they come, all but their closing brace.
class CallObject {
 public:
  enum class State : uint8_t { kOpen, kEnded, kDropped };

  State push(char byte, DeltaSink& sink) {
    const bool between_members = scanner_.depth() == 1 && !scanner_.in_string();
    if (!scanner_.push(byte)) return drop_as_invalid(sink);
    text_ += byte;
    if (streaming_ && scanner_.depth() > 1) {
      if (sent_++ == 0 && byte != '{') return drop("its arguments are not an object", sink);
      sink.arguments({&byte, 1});
    }
    if (!between_members) return State::kOpen;
    if (byte == ':') {
      key_ = json_string_value(take_part()).value_or("");
      if (key_ == "parameters") key_ = "arguments";  // the word of the tool's declaration
      if ((key_ == "name" && name_) || (key_ == "arguments" && arguments_)) return drop("it repeats a key", sink);
      streaming_ = key_ == "arguments" && name_;
    } else if (byte == ',' || byte == '}') {
      end_member(sink);
    }
    return byte == '}' ? end(sink) : State::kOpen;
  }

  bool lacks_only_its_brace() const { return scanner_.depth() == 1 && scanner_.after_value(); }

 private:
  static State drop(std::string_view why, DeltaSink& sink) {
    sink.drop_call(why);
    return State::kDropped;
  }

  static State drop_as_invalid(DeltaSink& sink) {
    return drop(fmt::format("it is not valid JSON, or its arguments nest more than {} deep", kMaxArgumentDepth), sink);
  }

  // The key or value between the last two separators.
  std::string_view take_part() {
    const size_t start = std::exchange(part_start_, text_.size());
    return trim(std::string_view(text_).substr(start, text_.size() - 1 - start));
  }

  void end_member(DeltaSink& sink) {
    const std::string_view value = take_part();
    streaming_ = false;
    if (key_ == "arguments") {
      // Some models write the object inside a string, as OpenAI's API does.
      arguments_ = value == "null" ? "{}" : json_string_value(value).value_or(std::string(value));
    } else if (key_ == "name") {
      name_ = json_string_value(value);
      if (name_ == "") name_.reset();
      if (name_) sink.start_call(*name_);
    }
  }

  State end(DeltaSink& sink) {
    if (!is_json(text_, kMaxArgumentDepth + 1)) return drop_as_invalid(sink);
    if (!name_) return drop("it has no name", sink);
    const std::string_view arguments = arguments_ ? trim(*arguments_) : "{}";
    if (!arguments.starts_with('{') || !is_json(arguments, kMaxArgumentDepth)) {
      return drop("its arguments are not an object", sink);
    }
    sink.arguments(arguments.substr(sent_));
    sink.end_call();
    return State::kEnded;
  }

  JsonScanner scanner_{kMaxArgumentDepth + 1};
  std::string text_;
  size_t part_start_ = 1;
  std::string key_;
  std::optional<std::string> name_;
  std::optional<std::string> arguments_;
  bool streaming_ = false;
  size_t sent_ = 0;  // bytes of the arguments
};

class Qwen3Reader final : public BlockReader {
 public:
  std::string_view marker() const override { return kOpenTag; }

  // The tag is an ordinary token, which a sentence may mention.
  Opening opening(std::string_view after, bool /*in_reasoning*/) const override {
    const size_t spaces = after.find_first_not_of(' ');
    if (std::min(spaces, after.size()) > kMaxOpeningBlanks) return Opening::kText;
    if (spaces == std::string_view::npos) return Opening::kUndecided;
    return after[spaces] == '{' || is_blank(after[spaces]) ? Opening::kBlock : Opening::kText;
  }

  bool read(std::string_view& text, bool last, DeltaSink& sink) override {
    while (!text.empty()) {
      if (call_) {
        read_call(text, sink);
        continue;
      }
      const std::array<std::string_view, 3> markers = {kCloseTag, kOpenTag, "{"};
      const Found found = find_marker(text, std::span(markers).first(skipping_ ? 2 : 3), last);
      if (!skipping_ && !is_blank(text.substr(0, found.plain))) {
        sink.drop_call("it is not a JSON object");
        skipping_ = true;
        continue;
      }
      text.remove_prefix(found.plain);
      if (found.marker.empty()) break;
      if (found.marker == "{") {
        call_.emplace();
        continue;
      }
      text.remove_prefix(found.marker.size());
      skipping_ = false;
      if (found.marker == kCloseTag) return true;
    }
    return false;
  }

  void cut(DeltaSink& sink) override {
    if (call_) sink.drop_call("the reply ended inside it");
  }

 private:
  void read_call(std::string_view& text, DeltaSink& sink) {
    const bool repair = text[0] == '<' && call_->lacks_only_its_brace();
    const CallObject::State state = call_->push(repair ? '}' : text[0], sink);
    skipping_ = state == CallObject::State::kDropped;
    // A byte that spoils the call may start the closing tag.
    if (!repair && !skipping_) text.remove_prefix(1);
    if (state != CallObject::State::kOpen) call_.reset();
  }

  std::optional<CallObject> call_;
  bool skipping_ = false;  // to the next tag
};

}  // namespace

std::unique_ptr<BlockReader> make_qwen3_reader() { return std::make_unique<Qwen3Reader>(); }

}  // namespace dunlin::reply
