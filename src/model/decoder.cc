#include "model/decoder.h"

#include <chrono>
#include <utility>

#include "base/log.h"

namespace dunlin {

Decoder::Decoder(std::unique_ptr<Backend> backend, ModelConfig config, const StoredWeights& weights, int max_rows,
                 int max_outputs)
    : backend_(std::move(backend)), config_(std::move(config)) {
  embedding_ = backend_->load_table(weights.embedding.read().view);
  rotary_frequencies_ = backend_->load_vector(config_.rotary_frequencies);
  auto last_report = std::chrono::steady_clock::now();
  for (const StoredLayer& stored : weights.layers) {
    layers_.push_back(load_layer(stored));
    if (const auto now = std::chrono::steady_clock::now(); now - last_report > std::chrono::seconds(5)) {
      log::info("Loaded {} of {} layers", layers_.size(), weights.layers.size());
      last_report = now;
    }
  }
  final_norm_ = load_norm(weights.final_norm);
  head_ = load_matrix({weights.head ? &*weights.head : &weights.embedding});

  const HeadColumns columns(config_.attention);
  for (auto* tensor : {&residual_, &normed_, &branch_}) *tensor = backend_->make_tensor(max_rows, config_.hidden_size);
  heads_ = backend_->make_tensor(max_rows, columns.end);
  attended_ = backend_->make_tensor(max_rows, columns.key);
  logits_ = backend_->make_tensor(max_outputs, config_.vocab_size);
  blocks_ = backend_->make_indices(max_rows, config_.attention.kv_heads * config_.selection.top_blocks);
  routing_ = {backend_->make_indices(max_rows, config_.active_experts),
              backend_->make_tensor(max_rows, config_.active_experts)};
}

Decoder::Layer Decoder::load_layer(const StoredLayer& stored) {
  Layer layer{.attention_norm = load_norm(stored.attention_norm),
              .mlp_norm = load_norm(stored.mlp_norm),
              .query_norm = load_norm(stored.query_norm),
              .key_norm = load_norm(stored.key_norm),
              .mlp = {.activation = config_.activation}};
  std::vector projections{&stored.query, &stored.key, &stored.value};
  if (const auto& indexer = stored.indexer) {
    projections.insert(projections.end(), {&indexer->query, &indexer->key});
    layer.index_query_norm = load_norm(indexer->query_norm);
    layer.index_key_norm = load_norm(indexer->key_norm);
  }
  layer.to_heads = load_matrix(projections);
  layer.from_heads = load_matrix({&stored.output});
  if (stored.router) {
    layer.router_gate = backend_->load_vector(stored.router->read_gate());
    layer.router_bias = backend_->load_vector(stored.router->bias);
  }
  if (stored.mlp) layer.mlp.always = load_mlp(*stored.mlp);
  for (const StoredMlp& expert : stored.experts) layer.mlp.routed.push_back(load_mlp(expert));
  return layer;
}

Mlp Decoder::load_mlp(const StoredMlp& stored) {
  return {load_matrix({&stored.gate}), load_matrix({&stored.up}), load_matrix({&stored.down})};
}

std::unique_ptr<Matrix> Decoder::load_matrix(const std::vector<const StoredMatrix*>& parts) {
  std::vector<LoadedMatrix> loaded(parts.size());
  std::vector<MatrixView> views(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    loaded[i] = parts[i]->read();
    views[i] = loaded[i].view;
  }
  return backend_->load_matrix(views);
}

std::unique_ptr<Vector> Decoder::load_norm(std::vector<float> stored) {
  if (stored.empty()) return nullptr;
  for (float& weight : stored) weight += config_.norm_offset;
  return backend_->load_vector(stored);
}

Tensor& Decoder::forward(const Step& step) {
  backend_->begin_step(step);
  backend_->embed(*embedding_, *residual_);
  for (int index = 0; std::cmp_less(index, layers_.size()); ++index) {
    run_attention(index);
    run_mlp(layers_[index]);
  }
  backend_->add_norm(*residual_, branch_.get(), *final_norm_, config_.norm_epsilon, *normed_);
  backend_->linear(*normed_, *head_, *logits_);
  return *logits_;
}

void Decoder::run_attention(int index) {
  const Layer& layer = layers_[index];
  backend_->add_norm(*residual_, index == 0 ? nullptr : branch_.get(), *layer.attention_norm, config_.norm_epsilon,
                     *normed_);
  backend_->linear(*normed_, *layer.to_heads, *heads_);
  const HeadTransform transform{layer.query_norm.get(),     layer.key_norm.get(), layer.index_query_norm.get(),
                                layer.index_key_norm.get(), config_.norm_epsilon, rotary_frequencies_.get()};
  backend_->norm_rotate_store(index, transform, *heads_);
  // Once the last layer's keys are stored, nothing depends on a row that gets no logits.
  if (&layer == &layers_.back()) backend_->keep_output_rows({residual_.get(), heads_.get()});

  const bool sparse = config_.layers[index].sparse_attention;
  if (sparse) backend_->select_blocks(index, *heads_, config_.selection, *blocks_);
  backend_->attend(index, *heads_, sparse ? blocks_.get() : nullptr, *attended_);
  backend_->linear(*attended_, *layer.from_heads, *branch_);
}

void Decoder::run_mlp(const Layer& layer) {
  backend_->add_norm(*residual_, branch_.get(), *layer.mlp_norm, config_.norm_epsilon, *normed_);
  const bool routed = layer.router_gate != nullptr;
  if (routed) {
    backend_->route(*normed_, {layer.router_gate.get(), layer.router_bias.get(), config_.routed_scale}, routing_);
  }
  backend_->experts(*normed_, layer.mlp, routed ? &routing_ : nullptr, *branch_);
}

}  // namespace dunlin
