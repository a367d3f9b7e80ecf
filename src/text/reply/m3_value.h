#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "text/reply/delta_sink.h"
#include "text/reply/json_text.h"
#include "text/reply/schema.h"

namespace dunlin::reply {

// Writes the text of an element as the JSON value that its schema calls for. Once only a string can come of it, the
// text is passed on as it arrives. Blank text is held, as children may yet follow.
class M3Value {
 public:
  // `max_depth` bounds a value that is written as JSON.
  explicit M3Value(size_t max_depth = 0) : max_depth_(max_depth), scanner_(max_depth) {}

  void push(std::string_view text, const Schema& schema, DeltaSink& sink);
  void close(const Schema& schema, DeltaSink& sink);

  const std::string& text() const { return text_; }

 private:
  enum class State : uint8_t { kBlank, kMaybeJson, kString };

  void start_string(DeltaSink& sink);

  size_t max_depth_;
  JsonScanner scanner_;
  State state_ = State::kBlank;
  std::string text_;
};

}  // namespace dunlin::reply
