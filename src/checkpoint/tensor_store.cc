#include "checkpoint/tensor_store.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "checkpoint/settings.h"
#include "checkpoint/tensor_names.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;

constexpr size_t kNamesShown = 20;

[[noreturn]] void refuse_folder_without_weights(const fs::path& folder) {
  std::string_view remedy = "download the weights, or pass --load-format dummy for random ones";
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path extension = entry.path().extension();
    if (extension == ".safetensors") {
      remedy = "download the index that lists its shards";
      break;
    }
    if (extension == ".bin" || extension == ".gguf" || extension == ".pth")
      remedy = "convert its weights to safetensors";
  }
  fail("{} has neither model.safetensors nor model.safetensors.index.json; {}", folder.string(), remedy);
}

// Only the name is judged: in a hub cache every file is a link that leads out of its folder.
bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && std::ranges::count(name, fs::path("..")) == 0 &&
         printable(name.string()) == name.string();
}

}  // namespace

TensorStore::TensorStore(fs::path folder) : folder_(std::move(folder)) {
  if (const fs::path single = folder_ / "model.safetensors"; fs::exists(single)) {
    add_file(single);
  } else if (const fs::path index = folder_ / "model.safetensors.index.json"; fs::exists(index)) {
    add_shards(index);
  } else {
    refuse_folder_without_weights(folder_);
  }
}

void TensorStore::add_file(const fs::path& path) {
  for (Tensor& tensor : read_safetensors(path)) {
    std::string canonical = canonical_name(tensor.name);
    if (is_skippable(canonical)) continue;
    if (wrapper_.empty() && canonical.starts_with("layers.")) {
      wrapper_ = tensor.name.substr(0, tensor.name.find("layers."));
    }
    const auto [place, added] = slots_.try_emplace(std::move(canonical));
    if (!added) fail("{} repeats {}; keep only one", tensor.describe(), place->second.tensor.describe());
    place->second.tensor = std::move(tensor);
  }
}

void TensorStore::add_shards(const fs::path& index_path) {
  const Setting weight_map = Setting::read(index_path)["weight_map"];
  if (!weight_map) weight_map.refuse("it must give each tensor's file");
  std::map<std::string, std::vector<std::string>> shards;
  for (const std::string& name : weight_map.keys()) {
    std::string canonical = canonical_name(name);
    if (is_skippable(canonical)) continue;
    const Setting file = weight_map[name];
    const auto [shard, added] = shards.try_emplace(file.text());
    if (added && !stays_inside(file.text())) file.refuse("it must name a file inside the checkpoint's folder");
    if (added && !fs::exists(folder_ / file.text())) {
      fail("the shard {} is missing; download it", (folder_ / file.text()).string());
    }
    shard->second.push_back(std::move(canonical));
  }
  for (const auto& [file, names] : shards) {
    add_file(folder_ / file);
    for (const std::string& name : names) {
      if (slots_.contains(name)) continue;
      fail("{} lacks the tensor {}, which {} lists; download both again", (folder_ / file).string(), printable(name),
           index_path.filename().string());
    }
  }
}

const Tensor* TensorStore::find(const std::string& canonical) {
  const auto found = slots_.find(canonical);
  if (found == slots_.end()) return nullptr;
  found->second.used = true;
  return &found->second.tensor;
}

const Tensor& TensorStore::get(const std::string& name) {
  const std::string canonical = canonical_name(name);
  if (const Tensor* tensor = find(canonical)) return *tensor;
  fail("{} has no tensor {}{}{}; check that config.json and the weights are of the same model", folder_.string(),
       name.starts_with("layers.") ? wrapper_ : "", name, canonical == name ? "" : fmt::format(" (or {})", canonical));
}

void TensorStore::refuse_unused() const {
  std::vector<std::string> names;
  for (const auto& [canonical, slot] : slots_) {
    if (!slot.used && !is_optional(canonical)) names.push_back(printable(slot.tensor.name));
  }
  if (names.empty()) return;
  std::ranges::sort(names);
  const size_t count = names.size();
  if (count > kNamesShown) {
    names.resize(kNamesShown);
    names.push_back(fmt::format("and {} more", count - kNamesShown));
  }
  fail("{} has tensors that the model of its config.json does not use; correct the config, or remove them:\n  {}",
       folder_.string(), fmt::join(names, "\n  "));
}

}  // namespace dunlin
