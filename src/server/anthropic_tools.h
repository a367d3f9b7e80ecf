#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "server/request_json.h"
#include "text/reply_rules.h"
#include "text/reply_syntax.h"

namespace dunlin {

// The `tools` and `tool_choice` of a Messages request. A deferred tool stays out of the prompt's list, and is described
// where the conversation loads it, so that loading one leaves the prompt's prefix as it was.
class AnthropicTools {
 public:
  AnthropicTools(const Field& body, ReplyRules& rules);

  // Each returns the text that tells the model.
  std::string load(const std::string& name);
  std::string withdraw(const std::string& name);

  std::vector<Tool> listed() const { return select(&Entry::is_listed); }
  std::vector<Tool> callable() const { return select(&Entry::is_callable); }

 private:
  struct Entry {
    Tool tool;
    bool is_listed;
    bool is_callable;
    bool is_described;
  };

  void add(Tool tool, bool is_listed, const Field& field);
  std::vector<Tool> select(bool Entry::* flag) const;

  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> places_;
};

}  // namespace dunlin
