#include "text/reply_parser.h"

#include <algorithm>
#include <string>
#include <utility>

#include "text/reply/block_reader.h"
#include "text/reply/scan.h"
#include "text/utf8.h"

namespace dunlin {

using reply::BlockReader;
using reply::DeltaSink;

// Reads the prose of a reply, and hands its tool blocks to a BlockReader. Each read_ function takes what it can from
// the front of the text, and returns false when it needs more.
struct ReplyParser::State {
  enum class Phase : uint8_t { kStart, kReasoning, kContent, kBlock };

  explicit State(ReplySyntax syntax)
      : think(think_tags(syntax.reasoning)),
        start(syntax.reasoning == Markup::kNone ? ReplyStart::kContent : syntax.start),
        pads_think_tags(syntax.reasoning == Markup::kQwen3) {
    if (syntax.calls == Markup::kMiniMaxM3) blocks = reply::make_m3_reader(std::move(syntax.tools));
    if (syntax.calls == Markup::kQwen3) blocks = reply::make_qwen3_reader();
    if (pads_think_tags) padded_close = '\n' + std::string(think.close);
    if (syntax.calls == Markup::kQwen3) padded_block = '\n' + std::string(blocks->marker());
    if (syntax.reasoning == Markup::kNone) enter_content();
  }

  void read(std::string_view bytes, bool last, DeltaSink& sink) {
    unfinished += bytes;
    const size_t whole = unfinished.size() - (last ? 0 : unfinished_utf8_suffix(unfinished));
    held += replace_invalid_utf8(std::string_view(unfinished).substr(0, whole));
    unfinished.erase(0, whole);

    std::string_view text = held;
    while (phase == Phase::kStart   ? read_start(text, last)
           : phase == Phase::kBlock ? read_block(text, last, sink)
                                    : read_prose(text, last, sink)) {
    }
    held.erase(0, held.size() - text.size());
    if (last && phase == Phase::kBlock) blocks->cut(sink);
  }

  bool read_start(std::string_view& text, bool last) {
    if (!last && (reply::may_become(text, think.open) || reply::may_become(text, think.close))) return false;
    if (text.starts_with(think.close)) {
      text.remove_prefix(think.close.size());
      close_reasoning();
    } else if (text.starts_with(think.open) || start == ReplyStart::kReasoning) {
      if (text.starts_with(think.open)) text.remove_prefix(think.open.size());
      enter(Phase::kReasoning, true);
      skips_newlines = pads_think_tags;
    } else {
      // If the model thinks without saying so, the closing tag is still no part of its answer.
      enter(Phase::kContent, start == ReplyStart::kOpen);
    }
    return true;
  }

  bool read_prose(std::string_view& text, bool last, DeltaSink& sink) {
    if (skips_newlines) {
      text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
      skips_newlines = text.empty();
    }
    const reply::Found found = reply::find_marker(text, markers, last);
    write(text.substr(0, found.plain), sink);
    text.remove_prefix(found.plain);
    if (found.marker.empty()) return false;

    const std::string_view after = text.substr(found.marker.size());
    if (found.marker == think.close || found.marker == padded_close) {
      close_reasoning();
    } else {
      switch (blocks->opening(after, phase == Phase::kReasoning)) {
        case BlockReader::Opening::kUndecided:
          if (last) sink.drop_call("the reply ended inside it");
          return false;
        case BlockReader::Opening::kBlock:
          phase = Phase::kBlock;
          break;
        case BlockReader::Opening::kText:
          write(found.marker, sink);
          break;
        case BlockReader::Opening::kStray:
          sink.drop_call("its marker is followed by no tag");
          break;
      }
    }
    text = after;
    return true;
  }

  bool read_block(std::string_view& text, bool last, DeltaSink& sink) {
    if (!blocks->read(text, last, sink)) return false;
    enter_content();
    blanks_after_block = "";
    return true;
  }

  void write(std::string_view text, DeltaSink& sink) {
    if (blanks_after_block) {
      if (reply::is_blank(text)) {
        *blanks_after_block += text;
        return;
      }
      sink.piece(ReplyDelta::Kind::kContent, *std::exchange(blanks_after_block, std::nullopt));
    }
    sink.piece(phase == Phase::kReasoning ? ReplyDelta::Kind::kReasoning : ReplyDelta::Kind::kContent, text);
  }

  void close_reasoning() {
    enter_content();
    skips_newlines = pads_think_tags;
  }

  void enter_content() { enter(Phase::kContent, false); }

  void enter(Phase next, bool awaits_close) {
    phase = next;
    markers.clear();
    if (awaits_close) markers = {think.close, padded_close};
    if (blocks) markers.insert(markers.end(), {blocks->marker(), padded_block});
    std::erase(markers, "");
  }

  const ThinkTags think;
  const ReplyStart start;
  std::unique_ptr<BlockReader> blocks;  // null if calls are plain text

  // Qwen3's template puts newlines around its tags, so they are part of the markup.
  const bool pads_think_tags;
  std::string padded_close;
  std::string padded_block;

  Phase phase = Phase::kStart;
  std::vector<std::string_view> markers;  // those that matter in this phase
  bool skips_newlines = false;
  std::optional<std::string> blanks_after_block;  // content only if more follows
  std::string unfinished;                         // the start of a character
  std::string held;
};

ReplyParser::ReplyParser(ReplySyntax syntax) : state_(std::make_unique<State>(std::move(syntax))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

void ReplyParser::push(std::string_view text, std::vector<ReplyDelta>& deltas) {
  DeltaSink sink(deltas);
  state_->read(text, false, sink);
}

void ReplyParser::finish(std::vector<ReplyDelta>& deltas) {
  DeltaSink sink(deltas);
  state_->read({}, true, sink);
}

bool ReplyParser::in_reasoning() const {
  return state_->phase == State::Phase::kReasoning ||
         (state_->phase == State::Phase::kStart && state_->start == ReplyStart::kReasoning);
}

bool ReplyParser::in_tool_block() const { return state_->phase == State::Phase::kBlock; }

}  // namespace dunlin
