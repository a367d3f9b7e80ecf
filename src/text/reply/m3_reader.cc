// M3's tool blocks: finds the tags, repairs them, and checks that they nest.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "text/reply/block_reader.h"
#include "text/reply/m3_arguments.h"
#include "text/reply/scan.h"
#include "text/reply_syntax.h"

namespace dunlin::reply {
namespace {

constexpr std::string_view kBlockTag = "<tool_call>";
constexpr std::string_view kInvoke = "invoke name=";

// What is between the brackets of the tag that `head` is, if it is one. An invoke may lack its first bracket.
std::optional<std::string_view> tag_of(std::string_view head) {
  head = skip_blanks(head);
  if (head.starts_with('<')) return head.substr(1);
  if (head.starts_with(kInvoke)) return head;
  return std::nullopt;
}

std::string_view unquoted(std::string_view name) {
  const bool quoted = name.size() >= 2 && (name[0] == '"' || name[0] == '\'') && name.back() == name[0];
  return quoted ? name.substr(1, name.size() - 2) : name;
}

class M3Reader final : public BlockReader {
 public:
  explicit M3Reader(std::shared_ptr<const std::vector<Tool>> tools) : tools_(std::move(tools)) {}

  std::string_view marker() const override { return kM3Marker; }

  Opening opening(std::string_view after, bool in_reasoning) const override {
    const std::string_view tag = skip_blanks(after);
    if (after.size() - tag.size() <= kMaxOpeningBlanks) {
      // Reasoning may well quote markup, so only the proper tag ends it.
      if (in_reasoning ? tag.starts_with(kBlockTag) : tag.starts_with('<') || tag.starts_with(kInvoke)) {
        return Opening::kBlock;
      }
      if (may_become(tag, in_reasoning ? kBlockTag : kInvoke)) return Opening::kUndecided;
    }
    return in_reasoning ? Opening::kText : Opening::kStray;
  }

  bool read(std::string_view& text, bool last, DeltaSink& sink) override {
    while (true) {
      const std::array<std::string_view, 2> ends = {kM3Marker, ">"};
      const Found found = find_marker(text, std::span(ends).first(place_ == Place::kHead ? 2 : 1), last);
      const std::string_view plain = text.substr(0, found.plain);
      text.remove_prefix(found.plain + found.marker.size());
      if (place_ == Place::kBody) {
        on_text(plain, sink);
      } else {
        head_ += plain;
      }
      if (found.marker.empty()) return false;
      if (found.marker == kM3Marker) {
        if (place_ != Place::kBody) on_untagged(std::exchange(head_, {}), sink);
        place_ = Place::kHead;
      } else if (end_head(sink)) {
        return true;
      }
    }
  }

  void cut(DeltaSink& sink) override {
    if (arguments_ || !(is_blank(head_) || skip_blanks(head_).starts_with("</"))) {
      drop("the reply ended inside it", sink);
    }
  }

 private:
  // Where in the text between two markers. A head runs to the first '>', and is a tag or the start of untagged text.
  enum class Place : uint8_t { kHead, kBody, kUntagged };

  struct Element {
    std::string key;
    bool has_text = false;
    bool has_children = false;
  };

  // True if the head is the tag that closes the block.
  bool end_head(DeltaSink& sink) {
    const std::optional<std::string_view> tag = tag_of(head_);
    if (!tag) {
      head_ += '>';
      place_ = Place::kUntagged;
      return false;
    }
    const bool closed = on_tag(*tag, sink);
    head_.clear();
    untagged_.reset();
    place_ = closed ? Place::kHead : Place::kBody;
    return closed;
  }

  bool on_tag(std::string_view tag, DeltaSink& sink) {
    if (arguments_ && read_element_tag(tag, sink)) return false;
    if (tag.starts_with(kInvoke)) {
      start_invoke(unquoted(trim(tag.substr(kInvoke.size()))), sink);
    } else if (tag == "tool_call" || tag == "/tool_call") {
      skipping_ = false;
    } else {
      drop("it has no invoke tag", sink);
      skipping_ = tag != "/invoke";
    }
    return tag == "/tool_call";
  }

  // False if the tag is not for this invoke, which is then dropped.
  bool read_element_tag(std::string_view tag, DeltaSink& sink) {
    const bool closing = tag.starts_with('/');
    const bool closes_current = closing && tag.substr(1) == open_.back().key;
    const bool is_outer = tag.starts_with(kInvoke) || tag == "/invoke" || tag == "/tool_call";
    const bool has_value = untagged_ && !is_blank(*untagged_);
    if (closes_current && !has_value) {
      close_element(sink);
    } else if (is_outer) {
      drop(has_value ? "a value has no tags" : "a closing tag is missing", sink);
      return false;
    } else if (closing && untagged_) {  // a value that lacks its opening tag
      open_element(tag.substr(1), sink);
      if (arguments_) on_text(*untagged_, sink);
      if (arguments_) close_element(sink);
    } else if (has_value) {
      drop("a value has no tags", sink);
    } else {
      open_element(tag, sink);  // a key may start with a slash
    }
    return true;
  }

  void start_invoke(std::string_view name, DeltaSink& sink) {
    skipping_ = false;
    if (name.empty()) return drop("it has no name", sink);
    Schema parameters;
    if (tools_) {
      const auto tool = std::ranges::find(*tools_, name, &Tool::name);
      if (tool != tools_->end()) parameters = schemas_.root(tool->parameters);
    }
    sink.start_call(name);
    arguments_.emplace(schemas_, std::move(parameters), sink);
    open_ = {{.key = "invoke", .has_children = true}};
  }

  void open_element(std::string_view key, DeltaSink& sink) {
    if (open_.back().has_text) return drop("a value is followed by a tag that does not close it", sink);
    if (open_.size() > kMaxArgumentDepth) {
      return drop(fmt::format("its arguments nest more than {} deep", kMaxArgumentDepth), sink);
    }
    open_.back().has_children = true;
    open_.push_back({std::string(key)});
    arguments_->open(key, sink);
  }

  void close_element(DeltaSink& sink) {
    open_.pop_back();
    arguments_->close(sink);
    if (!open_.empty()) return;
    arguments_.reset();
    sink.end_call();
  }

  void on_text(std::string_view text, DeltaSink& sink) {
    if (text.empty()) return;
    if (arguments_ && !open_.back().has_children) {
      open_.back().has_text = open_.back().has_text || !is_blank(text);
      arguments_->text(text, sink);
    } else if (!is_blank(text)) {
      drop("it has text outside its values", sink);
    }
  }

  void on_untagged(std::string text, DeltaSink& sink) {
    if (!arguments_) return on_text(text, sink);
    if (untagged_ && !is_blank(*untagged_)) return drop("a value has no tags", sink);
    untagged_ = std::move(text);
  }

  // Whatever else is wrong before the next invoke belongs to the same fault.
  void drop(std::string_view why, DeltaSink& sink) {
    if (!skipping_) sink.drop_call(why);
    skipping_ = true;
    arguments_.reset();
  }

  std::shared_ptr<const std::vector<Tool>> tools_;
  SchemaIndex schemas_;

  Place place_ = Place::kHead;
  std::string head_;
  std::optional<std::string> untagged_;  // what came between the last two markers, if it had no tag

  bool skipping_ = false;
  std::optional<M3Arguments> arguments_;  // inside an invoke
  std::vector<Element> open_;             // the invoke, and its open elements
};

}  // namespace

std::unique_ptr<BlockReader> make_m3_reader(std::shared_ptr<const std::vector<Tool>> tools) {
  return std::make_unique<M3Reader>(std::move(tools));
}

}  // namespace dunlin::reply
