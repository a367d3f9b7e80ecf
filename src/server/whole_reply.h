#pragma once

#include <string>
#include <vector>

#include "text/reply_delta.h"

namespace dunlin {

// A reply's deltas, joined. It has only the calls that were completed.
class WholeReply {
 public:
  struct Call {
    std::string name;
    std::string arguments;  // a JSON object
  };

  void add(const ReplyDelta& delta);

  const std::string& reasoning() const { return reasoning_; }
  const std::string& content() const { return content_; }
  const std::vector<Call>& calls() const { return calls_; }

 private:
  std::string reasoning_;
  std::string content_;
  std::vector<Call> calls_;
  Call open_call_;
};

}  // namespace dunlin
