#include "checkpoint/hub_settings.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "base/files.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;

// With a wait for a cached model's update before it, a failure is still reported within ten seconds.
constexpr Seconds kLongestAnswer{7};

bool is_true(const std::string& value) {
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(word, value.c_str()) == 0; });
}

fs::path path_or(const std::string& value, const fs::path& otherwise) {
  return value.empty() ? otherwise : fs::path(value);
}

fs::path expand_home(const fs::path& path) {
  if (*path.begin() != "~") return path;
  const std::string home = first_variable({"HOME"});
  if (home.empty()) fail("HOME is not set, so {} has no place; set HF_HOME to a folder", path.string());
  return home + path.string().substr(1);
}

Seconds timeout(const char* name) {
  const std::string text = first_variable({name});
  if (text.empty()) return kLongestAnswer;
  int64_t seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc() || *end != '\0' || seconds <= 0) {
    fail("{} must be a whole number of seconds above 0, not '{}'", name, excerpt(text));
  }
  return Seconds(static_cast<double>(seconds));
}

std::string read_token(const fs::path& home) {
  if (is_true(first_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}))) return "";
  std::string token = first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    const fs::path file = expand_home(path_or(first_variable({"HF_TOKEN_PATH"}), home / "token"));
    if (fs::exists(file)) token = read_text_file(file);
  }
  std::erase_if(token, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  return token;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path home =
      path_or(first_variable({"HF_HOME"}), path_or(first_variable({"XDG_CACHE_HOME"}), "~/.cache") / "huggingface");
  std::string endpoint = first_variable({"HF_ENDPOINT"});
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {
      .endpoint = endpoint.empty() ? "https://huggingface.co" : endpoint,
      .token = read_token(home),
      .cache = expand_home(path_or(first_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}), home / "hub")),
      .offline = is_true(first_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})),
      .show_progress = !is_true(first_variable({"HF_HUB_DISABLE_PROGRESS_BARS"})),
      .answer_timeout = std::min(timeout("HF_HUB_ETAG_TIMEOUT"), kLongestAnswer),
      .stall_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
  };
}

}  // namespace dunlin
