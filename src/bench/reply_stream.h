#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace dunlin::bench {

// What happened to one request. Times are seconds from the start of the load.
struct Reply {
  double due = 0;
  double start = 0;                 // when it got a slot
  std::vector<double> chunk_times;  // of the chunks with `choices`
  std::string text;                 // reasoning included
  std::optional<int> prompt_tokens, completion_tokens, cached_tokens;
  bool has_finish_reason = false;
  bool has_comments = false;
  std::string error;  // empty for a success

  bool ok() const { return error.empty(); }
  double ttft() const { return chunk_times.front() - start; }
  double e2el() const { return chunk_times.back() - start; }
  std::vector<double> gaps() const;
};

// Reads the server-sent events of a completion or a chat completion into a Reply.
class ReplyStream {
 public:
  explicit ReplyStream(Reply& reply) : reply_(reply) {}

  // The bytes may be cut anywhere. Throws an Error for an error event or a malformed line.
  void feed(std::string_view bytes, double now);

  // Call at the end of the body. Throws an Error if the stream ended early.
  void finish(double now);

 private:
  void read_line(std::string_view line, double now);
  void read_choice(const nlohmann::json& choice, double now);

  Reply& reply_;
  std::string unfinished_line_;
  bool done_ = false;
};

}  // namespace dunlin::bench
