#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/matrix.h"

// A model's weights by role, with names resolved and shapes checked. Matrices are read only when asked for.
namespace dunlin {

// A matrix in memory. Dropping `owner` gives the memory back.
struct LoadedMatrix {
  MatrixView view;
  std::shared_ptr<const void> owner;
};

struct StoredMatrix {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int cols = 0;
  std::function<LoadedMatrix()> read;  // keeps its files open; safe to call from any thread
};

struct StoredMlp {
  StoredMatrix gate, up, down;
};

// Norm weights are as stored, without ModelConfig::norm_offset.
struct StoredIndexer {
  StoredMatrix query, key;
  std::vector<float> query_norm, key_norm;
};

struct StoredRouter {
  std::function<std::vector<float>()> read_gate;  // [experts, hidden]
  std::vector<float> bias;                        // zeros if the model has none
};

struct StoredLayer {
  std::vector<float> attention_norm, mlp_norm;
  StoredMatrix query, key, value, output;
  std::vector<float> query_norm, key_norm;  // empty without QK norm
  std::optional<StoredIndexer> indexer;
  float key_scale = 1;  // an FP8 cache holds E4M3(x / scale)
  float value_scale = 1;
  std::optional<StoredMlp> mlp;  // the dense MLP, or the shared expert
  std::optional<StoredRouter> router;
  std::vector<StoredMlp> experts;
};

struct StoredWeights {
  StoredMatrix embedding;
  std::optional<StoredMatrix> head;  // absent when it is tied to the embedding
  std::vector<float> final_norm;
  std::vector<StoredLayer> layers;
};

}  // namespace dunlin
