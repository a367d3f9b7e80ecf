#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "server/request_json.h"
#include "text/reply_rules.h"
#include "text/reply_syntax.h"

namespace dunlin {

// A tool as the client knows it.
struct ClientTool {
  std::string name;
  std::string name_space;  // or empty
  bool is_custom = false;  // takes text, not JSON
};

// What the model calls the tool that a call or a choice names. It does not depend on the request's tools, so a history
// renders the same without them.
std::string read_function_name(const Field& item);

// The tools of one request. The model knows only a flat list of functions.
class ResponsesTools {
 public:
  // A tool that is declared again replaces itself.
  void read(const Field& list);
  void read_choice(const Field& choice, ReplyRules& rules) const;

  // The types of those that the server would have to run.
  const std::set<std::string>& ignored() const { return ignored_; }

  std::vector<Tool> take_functions() { return std::move(functions_); }

  // An undeclared name is a plain function's.
  ClientTool client_tool(const std::string& function_name) const;

 private:
  struct Declared {
    ClientTool tool;
    size_t place = 0;  // among the functions
  };

  void read_namespace(const Field& field);
  Tool& read_tool(const Field& field, const std::string& name_space);

  std::vector<Tool> functions_;
  std::unordered_map<std::string, Declared> declared_;
  std::set<std::string> ignored_;
};

}  // namespace dunlin
