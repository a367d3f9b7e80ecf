#pragma once

#include <optional>
#include <string>

#include "cli/engine_options.h"

namespace dunlin {

struct ChatOptions {
  EngineOptions engine;
  std::string system_prompt;
  std::optional<float> temperature;
  std::optional<int> max_tokens;
};

// Each line of stdin is a turn. Replies go to stdout, and all else to stderr. False if a piped turn got no answer.
bool chat(const ChatOptions& options);

}  // namespace dunlin
