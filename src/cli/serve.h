#pragma once

#include <string>
#include <vector>

#include "cli/engine_options.h"

namespace dunlin {

struct ServeOptions {
  EngineOptions engine;
  std::string host = "127.0.0.1";
  int port = 8000;
  std::vector<std::string> served_names;
  std::vector<std::string> api_keys;
  bool skip_tokenizer = false;
};

// Returns after SIGINT or SIGTERM.
void serve(const ServeOptions& options);

}  // namespace dunlin
