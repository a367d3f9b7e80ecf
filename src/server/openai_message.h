#pragma once

#include <span>
#include <string>
#include <vector>

#include "server/whole_reply.h"
#include "text/reply_delta.h"

// What a chat completion says of one choice's reply, as the fields of a JSON object.
namespace dunlin {

// `empty_is_null` is for a reply that was parsed.
std::string message_fields(const WholeReply& reply, bool empty_is_null);

class StreamedMessage {
 public:
  // The fields of one chunk's `delta` for each stretch of reasoning, of content, or of one call. There may be none.
  std::vector<std::string> add(std::span<const ReplyDelta> deltas);

 private:
  void send_call(bool ended, std::vector<std::string>& chunks);

  int call_index_ = -1;
  std::string unsent_head_;  // of the open call
  std::string unsent_arguments_;
};

}  // namespace dunlin
