#pragma once

#include <filesystem>
#include <string>
#include <unordered_map>

#include "checkpoint/safetensors.h"

namespace dunlin {

// The tensors of a folder's safetensors files by canonical name, less the skippable ones. It notes which were asked
// for.
class TensorStore {
 public:
  explicit TensorStore(std::filesystem::path folder);

  // Null if there is none.
  const Tensor* find(const std::string& canonical);
  // Takes either spelling, and refuses a checkpoint without the tensor.
  const Tensor& get(const std::string& name);
  void refuse_unused() const;

 private:
  struct Slot {
    Tensor tensor;
    bool used = false;
  };

  void add_file(const std::filesystem::path& path);
  void add_shards(const std::filesystem::path& index_path);

  std::filesystem::path folder_;
  std::string wrapper_;  // what this checkpoint puts before "layers."
  std::unordered_map<std::string, Slot> slots_;
};

}  // namespace dunlin
