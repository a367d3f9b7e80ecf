#include "bench/target.h"

#include <cstdlib>
#include <sstream>

#include "base/error.h"
#include "base/json.h"
#include "io/http.h"

namespace dunlin::bench {

Target::Target(std::string base_url, std::string api_key)
    : base_url_(std::move(base_url)), api_key_(std::move(api_key)) {
  if (!base_url_.starts_with("http://") && !base_url_.starts_with("https://")) {
    fail("--base-url must start with http:// or https://, not be '{}'", excerpt(base_url_));
  }
  while (base_url_.ends_with('/')) base_url_.pop_back();
  if (base_url_.ends_with("/v1")) base_url_.resize(base_url_.size() - 3);
}

std::string Target::exchange(const std::string& path, const std::string& json) const {
  HttpRequest request(url(path), api_key_);
  request.set_timeout(CURLOPT_CONNECTTIMEOUT_MS, Seconds(5));
  request.set_timeout(CURLOPT_TIMEOUT_MS, Seconds(json.empty() ? 10 : 120));
  if (!json.empty()) request.post_json(json);
  const std::string failure = request.perform();
  if (failure.empty()) return request.body();
  if (request.status() == 0) fail("{}: {}. Check --base-url, and that the server is ready", url(path), failure);
  fail("{}: {}{}", url(path), failure, request.status() == 401 ? ". Set --api-key or OPENAI_API_KEY" : "");
}

nlohmann::json Target::post(const std::string& path, const nlohmann::json& body) const {
  const std::string reply = exchange(path, body.dump());
  nlohmann::json parsed = nlohmann::json::parse(reply, nullptr, false);
  if (!parsed.is_object()) fail("{} answered '{}', which is not a JSON object", url(path), excerpt(reply));
  return parsed;
}

std::vector<ServedModel> Target::models() const {
  const std::string reply = exchange("/v1/models", "");
  std::vector<ServedModel> models;
  try {
    const auto list = nlohmann::json::parse(reply);
    const nlohmann::json::json_pointer vocab_size("/meta/n_vocab");
    for (const nlohmann::json& entry : list.at("data")) {
      models.push_back({.name = entry.at("id")});
      if (entry.contains(vocab_size)) models.back().vocab_size = entry.at(vocab_size).get<int>();
    }
  } catch (const nlohmann::json::exception&) {
    models.clear();
  }
  if (models.empty()) fail("{} lists no model in '{}'", url("/v1/models"), excerpt(reply));
  return models;
}

std::optional<int64_t> Target::prefix_cache_hits() const {
  std::istringstream metrics;
  try {
    metrics.str(exchange("/metrics", ""));
  } catch (const Error&) {
    return std::nullopt;  // the route is optional
  }
  std::optional<int64_t> hits;
  for (std::string line; std::getline(metrics, line);) {
    if (!line.starts_with("vllm:prefix_cache_hits_total")) continue;
    const size_t labels_end = line.rfind('}');
    const size_t value = line.find(' ', labels_end == std::string::npos ? 0 : labels_end);
    if (value != std::string::npos) hits = hits.value_or(0) + static_cast<int64_t>(std::strtod(&line[value], nullptr));
  }
  return hits;
}

}  // namespace dunlin::bench
