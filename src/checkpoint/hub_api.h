#pragma once

#include <string>

#include "checkpoint/hub_cache.h"
#include "checkpoint/hub_settings.h"

namespace dunlin {

// Asks the hub about one model. All the questions together have `patience` to be answered. Throws an Error.
class HubApi {
 public:
  HubApi(HubSettings settings, std::string id, Seconds patience);

  std::string commit_of(const std::string& revision) const;
  HubListing listing(const std::string& commit) const;

 private:
  struct Page {
    std::string body, next_url;
  };
  Page get(const std::string& url) const;

  HubSettings settings_;
  std::string id_;
  std::chrono::time_point<std::chrono::steady_clock, Seconds> deadline_;
};

// The cause of a failed request to the hub, followed by the remedy.
std::string explain_hub_failure(const HubSettings& settings, const HttpRequest& request, const std::string& failure);

}  // namespace dunlin
