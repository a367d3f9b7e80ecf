#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace dunlin {

struct HubFile {
  int64_t size = 0;
  std::string git_sha1;
  std::string lfs_sha256;  // empty for a file that is kept in git itself
  std::string xet_hash;    // only passed on to huggingface_hub

  // The hash of the content, which names its blob.
  const std::string& etag() const { return lfs_sha256.empty() ? git_sha1 : lfs_sha256; }

  // The hub masks the hashes of a gated model from those who may not read it.
  bool is_verifiable() const;
};

// Every file of a commit, by path.
using HubListing = std::map<std::string, HubFile>;

bool is_commit(std::string_view text);

// One model's part of the hub cache. Ids, revisions, commits and names must have been checked by the caller.
class HubCache {
 public:
  HubCache(const std::filesystem::path& root, std::string id);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(const HubFile& file) const { return folder_ / "blobs" / file.etag(); }
  std::filesystem::path partial_blob(const HubFile& file) const { return blob(file) += ".incomplete"; }
  std::filesystem::path lock(const HubFile& file) const { return locks_ / (file.etag() + ".lock"); }

  std::optional<std::string> commit_of(const std::string& revision) const;
  void save_ref(const std::string& revision, const std::string& commit) const;

  std::optional<HubListing> listing(const std::string& commit) const;
  void save_listing(const std::string& commit, const HubListing& listing) const;

  void create_folders(const std::string& commit) const;
  void link(const std::string& commit, const std::string& name, const HubFile& file) const;

 private:
  std::filesystem::path listing_path(const std::string& commit) const { return folder_ / "trees" / (commit + ".json"); }

  std::filesystem::path folder_, locks_;
};

}  // namespace dunlin
