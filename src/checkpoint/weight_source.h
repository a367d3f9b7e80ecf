#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "checkpoint/config.h"
#include "checkpoint/quantization.h"
#include "checkpoint/weights.h"

namespace dunlin {

// Where the values of a model's tensors come from. Names are MiniMax's, without their wrappers.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual StoredMatrix matrix(const std::string& module, int rows, int cols) = 0;
  virtual std::function<std::vector<float>()> floats(const std::string& name, std::vector<int64_t> shape) = 0;
  virtual float cache_scale(const std::string& name) = 0;  // 1 if there is none
};

// Asks the source for everything that the config calls for.
StoredWeights gather_weights(const ModelConfig& config, WeightSource& source);

StoredWeights file_weights(const std::filesystem::path& folder, const ModelConfig& config,
                           const Quantization& quantization);
StoredWeights dummy_weights(const ModelConfig& config, const Quantization& quantization, uint64_t seed);

}  // namespace dunlin
