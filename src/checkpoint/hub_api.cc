#include "checkpoint/hub_api.h"

#include "base/error.h"
#include "base/json.h"

namespace dunlin {
namespace {

// From a header such as: <https://host/page2>; rel="next"
std::string next_link(const std::string& header) {
  const size_t end = header.find(">; rel=\"next\"");
  if (end == std::string::npos) return "";
  const size_t start = header.rfind('<', end) + 1;
  return header.substr(start, end - start);
}

}  // namespace

std::string explain_hub_failure(const HubSettings& settings, const HttpRequest& request, const std::string& failure) {
  const long status = request.status();
  if (status == 401 || status == 403) {
    return fmt::format("{} answered {}. Check the model's name. If it is private or gated, get access on its page, {}",
                       settings.endpoint, failure,
                       settings.token.empty() ? "and set HF_TOKEN" : "and check that HF_TOKEN is valid for it");
  }
  if (status == 404) {
    return fmt::format("{} answered {}. Check the model's name and revision", settings.endpoint, failure);
  }
  if (status >= 400) return fmt::format("{} answered {}. Try again later", settings.endpoint, failure);
  return fmt::format("no whole answer from {}: {}. Check the network, HTTPS_PROXY and HF_ENDPOINT", settings.endpoint,
                     failure);
}

HubApi::HubApi(HubSettings settings, std::string id, Seconds patience)
    : settings_(std::move(settings)), id_(std::move(id)), deadline_(std::chrono::steady_clock::now() + patience) {}

HubApi::Page HubApi::get(const std::string& url) const {
  // A mirror may link to the next page on another host.
  HttpRequest request(url, url.starts_with(settings_.endpoint + "/") ? settings_.token : "");
  request.set_timeout(CURLOPT_TIMEOUT_MS, deadline_ - std::chrono::steady_clock::now());
  request.set(CURLOPT_ACCEPT_ENCODING, "");
  const std::string failure = request.perform();
  if (!failure.empty()) throw Error(explain_hub_failure(settings_, request, failure));
  if (std::chrono::steady_clock::now() > deadline_) fail("{} is too slow to list the files", settings_.endpoint);
  return {request.body(), next_link(request.header("Link"))};
}

std::string HubApi::commit_of(const std::string& revision) const {
  const Page page = get(fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, id_, url_segment(revision)));
  const auto model = nlohmann::json::parse(page.body, nullptr, false);
  const auto sha = model.find("sha");
  if (sha == model.end() || !sha->is_string() || !is_commit(sha->get<std::string>())) {
    fail("{} names no commit in its answer '{}'. Check HF_ENDPOINT", settings_.endpoint, excerpt(page.body));
  }
  return *sha;
}

HubListing HubApi::listing(const std::string& commit) const {
  HubListing files;
  // Folders are listed too, since huggingface_hub takes a cached listing to be whole.
  std::string url = fmt::format("{}/api/models/{}/tree/{}?recursive=true", settings_.endpoint, id_, commit);
  while (!url.empty()) {
    const Page page = get(url);
    try {
      for (const nlohmann::json& entry : nlohmann::json::parse(page.body)) {
        if (entry.at("type") != "file") continue;
        HubFile& file = files[entry.at("path")] = {.size = entry.at("size"), .git_sha1 = entry.at("oid")};
        if (const auto lfs = entry.find("lfs"); lfs != entry.end() && !lfs->is_null()) file.lfs_sha256 = lfs->at("oid");
        if (const auto xet = entry.find("xetHash"); xet != entry.end() && xet->is_string()) file.xet_hash = *xet;
      }
    } catch (const nlohmann::json::exception& error) {
      fail("{} gave no list of files: {}. Check HF_ENDPOINT", settings_.endpoint, excerpt(error.what()));
    }
    url = page.next_url;
  }
  return files;
}

}  // namespace dunlin
