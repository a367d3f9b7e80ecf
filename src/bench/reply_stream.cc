#include "bench/reply_stream.h"

#include <limits>

#include "base/error.h"
#include "base/json.h"
#include "io/http.h"

namespace dunlin::bench {
namespace {

constexpr size_t kMaxLineBytes = size_t{16} << 20;

// Null if `object` is not an object or lacks the key.
const nlohmann::json& field(const nlohmann::json& object, std::string_view key) {
  static const nlohmann::json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string_view text_of(const nlohmann::json& value) {
  return value.is_string() ? value.get_ref<const std::string&>() : std::string_view();
}

void read_count(const nlohmann::json& value, std::optional<int>& count) {
  if (value.is_null()) return;
  if (!value.is_number_unsigned() || value.get<uint64_t>() > std::numeric_limits<int>::max()) {
    fail("the stream's usage holds something other than a count");
  }
  count = value.get<int>();
}

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r") + 1 - first);
}

}  // namespace

std::vector<double> Reply::gaps() const {
  std::vector<double> gaps;
  for (size_t i = 1; i < chunk_times.size(); ++i) gaps.push_back(chunk_times[i] - chunk_times[i - 1]);
  return gaps;
}

void ReplyStream::feed(std::string_view bytes, double now) {
  for (size_t end = bytes.find('\n'); end != std::string_view::npos; end = bytes.find('\n')) {
    if (unfinished_line_.empty()) {
      read_line(bytes.substr(0, end), now);
    } else {
      read_line(unfinished_line_.append(bytes.substr(0, end)), now);
      unfinished_line_.clear();
    }
    bytes.remove_prefix(end + 1);
  }
  unfinished_line_ += bytes;
  if (unfinished_line_.size() > kMaxLineBytes) fail("a line of the stream is over {} MiB", kMaxLineBytes >> 20);
}

void ReplyStream::finish(double now) {
  feed("\n", now);
  if (!done_) fail("the stream ended before [DONE]");
  if (reply_.chunk_times.empty()) fail("the stream had no chunk with choices");
}

void ReplyStream::read_line(std::string_view line, double now) {
  if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
  line = trimmed(line);
  if (line.empty()) return;
  if (line.starts_with(':')) {
    reply_.has_comments = true;
    return;
  }
  if (!line.starts_with("data:")) fail("the stream has a line without data: {}", excerpt(line));
  const std::string_view data = trimmed(line.substr(5));
  if (data == "[DONE]") {
    done_ = true;
    return;
  }
  const auto chunk = nlohmann::json::parse(data, nullptr, false);
  if (!chunk.is_object()) fail("the stream has data that is not a JSON object: {}", excerpt(data));
  if (!field(chunk, "error").is_null() || text_of(field(chunk, "object")) == "error") {
    fail("the stream ended in an error: {}", excerpt(data));
  }
  if (const nlohmann::json& choices = field(chunk, "choices"); choices.is_array() && !choices.empty()) {
    read_choice(choices.front(), now);
  }
  // llama-server puts the usage in its last chunk with choices.
  const nlohmann::json& usage = field(chunk, "usage");
  read_count(field(usage, "prompt_tokens"), reply_.prompt_tokens);
  read_count(field(usage, "completion_tokens"), reply_.completion_tokens);
  read_count(field(field(usage, "prompt_tokens_details"), "cached_tokens"), reply_.cached_tokens);
}

void ReplyStream::read_choice(const nlohmann::json& choice, double now) {
  const std::string_view reason = text_of(field(choice, "finish_reason"));
  if (reason == "abort" || reason == "error") fail("the server ended the stream with finish_reason {}", reason);
  reply_.has_finish_reason |= !reason.empty();

  const size_t had = reply_.text.size();
  const nlohmann::json& delta = field(choice, "delta");
  const std::string_view reasoning = text_of(field(delta, "reasoning"));
  reply_.text += reasoning.empty() ? text_of(field(delta, "reasoning_content")) : reasoning;
  reply_.text += text_of(delta.is_null() ? field(choice, "text") : field(delta, "content"));
  // A chat may announce the role before the prompt has been read.
  const bool only_announces = reply_.text.size() == had && reason.empty() && !field(delta, "role").is_null();
  if (!only_announces) reply_.chunk_times.push_back(now);
}

}  // namespace dunlin::bench
