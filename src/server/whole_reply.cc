#include "server/whole_reply.h"

#include <utility>

namespace dunlin {

void WholeReply::add(const ReplyDelta& delta) {
  using enum ReplyDelta::Kind;
  switch (delta.kind) {
    case kReasoning:
      reasoning_ += delta.text;
      break;
    case kContent:
      content_ += delta.text;
      break;
    case kCallStart:
      open_call_ = {.name = delta.text};
      break;
    case kArguments:
      open_call_.arguments += delta.text;
      break;
    case kCallEnd:
      calls_.push_back(std::exchange(open_call_, {}));
      break;
    case kCallDropped:
      break;
  }
}

}  // namespace dunlin
