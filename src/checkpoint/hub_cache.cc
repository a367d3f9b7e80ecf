#include "checkpoint/hub_cache.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "io/atomic_write.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;

constexpr int kListingVersion = 1;

bool is_hex(std::string_view text, size_t length) {
  return text.size() == length && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

bool HubFile::is_verifiable() const { return size >= 0 && is_hex(etag(), lfs_sha256.empty() ? 40 : 64); }

bool is_commit(std::string_view text) { return is_hex(text, 40); }

HubCache::HubCache(const fs::path& root, std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  folder_ = root / ("models--" + id);
  locks_ = root / ".locks" / folder_.filename();
}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  if (!fs::is_regular_file(ref)) return std::nullopt;
  std::string commit = read_text_file(ref);
  commit.erase(commit.find_last_not_of(" \r\n") + 1);
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

void HubCache::save_ref(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) write_file_atomically(folder_ / "refs" / revision, commit);
}

std::optional<HubListing> HubCache::listing(const std::string& commit) const {
  const fs::path path = listing_path(commit);
  if (!fs::exists(path)) return std::nullopt;
  try {
    const nlohmann::json saved = read_json_file(path);
    if (saved.at("format_version") != kListingVersion) return std::nullopt;
    HubListing files;
    for (const auto& [name, file] : saved.at("files").items()) {
      files[name] = {file.at("size"), file.at("blob_id"), file.value("lfs_sha256", ""), file.value("xet_hash", "")};
      if (!files[name].is_verifiable()) return std::nullopt;
    }
    return files;
  } catch (const std::exception& error) {
    log::warning("Ignoring the cached list of files {}: {}", path.string(), error.what());
    return std::nullopt;
  }
}

void HubCache::save_listing(const std::string& commit, const HubListing& listing) const {
  nlohmann::json files = nlohmann::json::object();
  for (const auto& [name, file] : listing) {
    if (!file.is_verifiable()) return;
    nlohmann::json& entry = files[name] = {{"size", file.size}, {"blob_id", file.git_sha1}};
    if (!file.lfs_sha256.empty()) entry.update({{"lfs_sha256", file.lfs_sha256}, {"lfs_size", file.size}});
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
  }
  const nlohmann::json saved = {{"format_version", kListingVersion}, {"files", files}};
  write_file_atomically(listing_path(commit), saved.dump(1));
}

void HubCache::create_folders(const std::string& commit) const {
  for (const fs::path& path : {folder_ / "blobs", snapshot(commit), locks_}) fs::create_directories(path);
}

void HubCache::link(const std::string& commit, const std::string& name, const HubFile& file) const {
  const fs::path path = snapshot(commit) / name;
  if (fs::exists(path)) return;
  fs::remove(path);  // a link whose blob is gone
  fs::create_symlink(fs::path("../../blobs") / file.etag(), path);
}

}  // namespace dunlin
