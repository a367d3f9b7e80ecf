#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"

namespace dunlin::bench {

struct ServedModel {
  std::string name;
  std::optional<int> vocab_size;  // only llama-server tells
};

// The server under test, for the questions around a load. Throws an Error that names the URL.
class Target {
 public:
  // `base_url` may end in "/" or "/v1".
  Target(std::string base_url, std::string api_key);

  std::string url(const std::string& path) const { return base_url_ + path; }
  const std::string& api_key() const { return api_key_; }

  nlohmann::json post(const std::string& path, const nlohmann::json& body) const;
  std::vector<ServedModel> models() const;

  // The prompt tokens that the prefix cache has served so far, if the server counts them under vLLM's name.
  std::optional<int64_t> prefix_cache_hits() const;

 private:
  std::string exchange(const std::string& path, const std::string& json) const;

  std::string base_url_, api_key_;
};

}  // namespace dunlin::bench
