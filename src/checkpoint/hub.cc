#include "checkpoint/hub.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/hub_api.h"
#include "checkpoint/hub_download.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

const std::string kIndex = "model.safetensors.index.json";
const std::string kSingleShard = "model.safetensors";

// A model that is cached already does not wait long to hear of an update.
constexpr Seconds kPatienceWhenCached{2.5};

bool is_word_character(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

bool is_id_part(std::string_view part) {
  return !part.empty() && part.size() <= 96 && is_word_character(part.front()) && is_word_character(part.back()) &&
         std::ranges::all_of(part, [](char c) { return is_word_character(c) || c == '-' || c == '.'; });
}

// A revision also names a file under refs/.
bool is_revision(const std::string& revision) {
  const fs::path path(revision);
  return !revision.empty() && revision.size() <= 200 && path.is_relative() &&
         std::ranges::none_of(revision, [](unsigned char c) { return std::iscntrl(c) != 0; }) &&
         std::ranges::none_of(path, [](const fs::path& part) { return part.empty() || part == "." || part == ".."; });
}

// Everything wanted but the shards.
Names small_files(HubFiles wanted, const HubListing& listing) {
  Names names = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
                 "chat_template.json"};
  if (wanted != HubFiles::kTokenizer) names.insert({"generation_config.json", "hf_quant_config.json"});
  if (wanted == HubFiles::kAll) names.insert(kIndex);
  std::erase_if(names, [&](const std::string& name) { return !listing.contains(name); });
  names.insert(wanted == HubFiles::kTokenizer ? "tokenizer.json" : "config.json");
  return names;
}

// The small files must be in the snapshot.
Names shards(HubFiles wanted, const fs::path& snapshot) {
  if (wanted != HubFiles::kAll) return {};
  if (!fs::exists(snapshot / kIndex)) return {kSingleShard};
  const nlohmann::json index = read_json_file(snapshot / kIndex);
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) fail("its {} has no weight_map", kIndex);
  Names names;
  for (const nlohmann::json& shard : *weight_map) {
    if (!shard.is_string()) fail("the weight_map of its {} must hold file names", kIndex);
    names.insert(shard.get<std::string>());
  }
  for (const std::string& name : names) {
    if (!name.ends_with(".safetensors") || name.find('/') != std::string::npos || name != excerpt(name)) {
      fail("its {} names '{}', which is not a safetensors file beside it", kIndex, excerpt(name));
    }
  }
  return names;
}

Names absent_from(const fs::path& snapshot, Names names) {
  std::erase_if(names, [&](const std::string& name) { return fs::exists(snapshot / name); });
  return names;
}

// Without a saved listing, as older versions of huggingface_hub leave a cache, optional files count as not existing.
bool is_complete(const fs::path& snapshot, const std::optional<HubListing>& listing, HubFiles wanted) {
  return absent_from(snapshot, small_files(wanted, listing.value_or(HubListing()))).empty() &&
         absent_from(snapshot, shards(wanted, snapshot)).empty();
}

void complete_snapshot(const HubSettings& settings, const HubCache& cache, const std::string& id,
                       const std::string& commit, const HubListing& listing, HubFiles wanted) {
  const fs::path snapshot = cache.snapshot(commit);
  if (is_complete(snapshot, listing, wanted)) return;
  cache.create_folders(commit);
  cache.save_listing(commit, listing);
  const auto download = [&](const Names& names) {
    HubListing files;
    for (const std::string& name : absent_from(snapshot, names)) {
      const auto file = listing.find(name);
      if (file == listing.end()) {
        fail("it has no {}. Choose a model in the transformers layout, with safetensors weights", name);
      }
      files.insert(*file);
    }
    download_hub_files(settings, cache, id, commit, files);
  };
  download(small_files(wanted, listing));
  download(shards(wanted, snapshot));
}

fs::path find_or_download(const std::string& id, const std::string& revision, HubFiles wanted) {
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings.cache, id);
  const std::optional<std::string> known = cache.commit_of(revision);
  std::optional<HubListing> listing = known ? cache.listing(*known) : std::nullopt;
  const bool cached = known && is_complete(cache.snapshot(*known), listing, wanted);

  if (cached && is_commit(revision) && listing) return cache.snapshot(revision);
  if (settings.offline) {
    if (!cached) {
      fail("HF_HUB_OFFLINE is set, and {} holds no whole copy. Unset it to download the model",
           settings.cache.string());
    }
    log::info("Offline (HF_HUB_OFFLINE): using the cached copy of {}", id);
    return cache.snapshot(*known);
  }

  std::string commit;
  try {
    const HubApi api(settings, id,
                     cached ? std::min(kPatienceWhenCached, settings.answer_timeout) : settings.answer_timeout);
    commit = api.commit_of(revision);
    if (commit != known || !listing) listing = api.listing(commit);
  } catch (const Error& error) {
    if (!cached) throw;
    log::warning("Offline: using the cached copy of {}, which may be out of date ({})", id, error.what());
    return cache.snapshot(*known);
  }
  complete_snapshot(settings, cache, id, commit, *listing, wanted);
  if (!is_commit(revision)) cache.save_ref(revision, commit);
  return cache.snapshot(commit);
}

}  // namespace

bool is_hub_id(std::string_view name) {
  if (name.find("--") != std::string_view::npos || name.find("..") != std::string_view::npos) return false;
  const size_t slash = name.find('/');
  if (slash == std::string_view::npos) return is_id_part(name);
  return is_id_part(name.substr(0, slash)) && is_id_part(name.substr(slash + 1));
}

fs::path hub_snapshot(const std::string& id, const std::string& revision, HubFiles files) {
  if (!is_hub_id(id)) fail("'{}' is neither a folder nor a Hugging Face id of the form owner/name", excerpt(id));
  if (!is_revision(revision)) fail("the revision '{}' is not a branch, a tag or a commit", excerpt(revision));
  try {
    return find_or_download(id, revision, files);
  } catch (const Error& error) {
    fail("cannot download {}: {}", id, error.what());
  } catch (const fs::filesystem_error& error) {
    fail("cannot download {}: {}: {}. Set HF_HOME to a folder that you can write to", id,
         (error.path2().empty() ? error.path1() : error.path2()).string(), error.code().message());
  }
}

}  // namespace dunlin
