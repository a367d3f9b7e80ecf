#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/config.h"
#include "checkpoint/weights.h"

namespace dunlin {

// A model's weights on a back end, and its forward pass. Every supported architecture is this one class.
class Decoder {
 public:
  // Reads all the weights. A step may have up to `max_rows` rows, of which `max_outputs` get logits.
  Decoder(std::unique_ptr<Backend> backend, ModelConfig config, const StoredWeights& weights, int max_rows,
          int max_outputs);

  // Starts a step, and returns the logits of its output rows.
  Tensor& forward(const Step& step);

  Backend& backend() const { return *backend_; }

 private:
  struct Layer {
    std::unique_ptr<Vector> attention_norm, mlp_norm;
    std::unique_ptr<Matrix> to_heads, from_heads;
    std::unique_ptr<Vector> query_norm, key_norm, index_query_norm, index_key_norm;
    std::unique_ptr<Vector> router_gate, router_bias;
    MlpLayer mlp;
  };

  // Reads some weights and gives them to the back end. Any thread may run it.
  using Load = std::function<void()>;

  void load_weights(const StoredWeights& weights);
  void plan_layer(const StoredLayer& stored, Layer& layer, std::vector<Load>& loads);
  void plan_mlp(const StoredMlp& stored, Mlp& mlp, std::vector<Load>& loads);
  Load matrix_load(std::vector<const StoredMatrix*> parts, std::unique_ptr<Matrix>& matrix);
  std::unique_ptr<Vector> load_norm(std::vector<float> stored);

  void run_pass();
  void run_attention(int index);
  void run_mlp(const Layer& layer);

  std::unique_ptr<Backend> backend_;
  ModelConfig config_;

  std::unique_ptr<Table> embedding_;
  std::unique_ptr<Vector> rotary_frequencies_, final_norm_;
  std::vector<Layer> layers_;
  std::unique_ptr<Matrix> head_;

  // `branch_` is the latest attention or MLP output, which the next norm adds to the residual.
  std::unique_ptr<Tensor> residual_, normed_, branch_, heads_, attended_, logits_;
  std::unique_ptr<Indices> blocks_;
  Routing routing_;
};

}  // namespace dunlin
