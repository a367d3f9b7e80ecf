#pragma once

#include <filesystem>
#include <string>

#include "io/http.h"

namespace dunlin {

// What huggingface_hub's environment variables ask for.
struct HubSettings {
  std::string endpoint;  // without a final slash
  std::string token;     // may be empty
  std::filesystem::path cache;
  bool offline = false;
  bool show_progress = true;
  Seconds answer_timeout{};  // to connect, and for a whole question about a model
  Seconds stall_timeout{};   // without a byte of a file

  static HubSettings from_environment();
};

}  // namespace dunlin
