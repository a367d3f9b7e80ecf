#include "model/decoder.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/log.h"

namespace dunlin {
namespace {

// Starts them in order, so that files are read from front to back. The first failure stops the rest.
void run_loads(const std::vector<std::function<void()>>& loads, int threads) {
  using Clock = std::chrono::steady_clock;
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto start = Clock::now();
  auto last_report = start;
  const auto work = [&] {
    try {
      for (size_t index = next++; index < loads.size(); index = next++) {
        loads[index]();
        const std::lock_guard lock(mutex);
        if (Clock::now() - last_report < std::chrono::seconds(5)) continue;
        log::info("Loaded {} of {} matrices", index + 1, loads.size());
        last_report = Clock::now();
      }
    } catch (...) {
      next = loads.size();
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers(threads - 1);
    for (std::jthread& helper : helpers) helper = std::jthread(work);
    work();
  }
  if (failure) std::rethrow_exception(failure);
  log::info("Loaded the weights in {:.1f} s", std::chrono::duration<double>(Clock::now() - start).count());
}

}  // namespace

Decoder::Decoder(std::unique_ptr<Backend> backend, ModelConfig config, const StoredWeights& weights, int max_rows,
                 int max_outputs)
    : backend_(std::move(backend)), config_(std::move(config)) {
  load_weights(weights);
  const HeadColumns columns(config_.attention);
  residual_ = backend_->make_tensor(max_rows, config_.hidden_size);
  normed_ = backend_->make_tensor(max_rows, config_.hidden_size, Precision::kOperand);
  branch_ = backend_->make_tensor(max_rows, config_.hidden_size);
  heads_ = backend_->make_tensor(max_rows, columns.end);
  attended_ = backend_->make_tensor(max_rows, columns.key, Precision::kOperand);
  logits_ = backend_->make_tensor(max_outputs, config_.vocab_size);
  blocks_ = backend_->make_indices(max_rows, config_.attention.kv_heads * config_.selection.top_blocks);
  routing_ = {backend_->make_indices(max_rows, config_.active_experts),
              backend_->make_tensor(max_rows, config_.active_experts)};
  backend_->record_pass([this] { run_pass(); });
}

void Decoder::load_weights(const StoredWeights& weights) {
  rotary_frequencies_ = backend_->load_vector(config_.rotary_frequencies);
  final_norm_ = load_norm(weights.final_norm);
  // The two largest come first, so that no thread is left alone with one at the end.
  std::vector<Load> loads{[&] { embedding_ = backend_->load_table(weights.embedding.read().view); },
                          matrix_load({weights.head ? &*weights.head : &weights.embedding}, head_)};
  layers_.resize(weights.layers.size());
  for (size_t i = 0; i < layers_.size(); ++i) plan_layer(weights.layers[i], layers_[i], loads);
  run_loads(loads, backend_->loading_threads());
  for (Layer& layer : layers_) layer.mlp.directory = backend_->list_experts(layer.mlp);
}

// Loads the vectors at once, and leaves the rest for later.
void Decoder::plan_layer(const StoredLayer& stored, Layer& layer, std::vector<Load>& loads) {
  layer = {.attention_norm = load_norm(stored.attention_norm),
           .mlp_norm = load_norm(stored.mlp_norm),
           .query_norm = load_norm(stored.query_norm),
           .key_norm = load_norm(stored.key_norm),
           .mlp = {.routed = std::vector<Mlp>(stored.experts.size()), .activation = config_.activation}};
  std::vector projections{&stored.query, &stored.key, &stored.value};
  if (const auto& indexer = stored.indexer) {
    projections.insert(projections.end(), {&indexer->query, &indexer->key});
    layer.index_query_norm = load_norm(indexer->query_norm);
    layer.index_key_norm = load_norm(indexer->key_norm);
  }
  loads.push_back(matrix_load(std::move(projections), layer.to_heads));
  loads.push_back(matrix_load({&stored.output}, layer.from_heads));
  if (stored.router) {
    layer.router_bias = backend_->load_vector(stored.router->bias);
    loads.emplace_back(
        [&] { layer.router_gate = backend_->load_router_gate(stored.router->read_gate(), config_.experts); });
  }
  if (stored.mlp) plan_mlp(*stored.mlp, layer.mlp.always, loads);
  for (size_t i = 0; i < stored.experts.size(); ++i) plan_mlp(stored.experts[i], layer.mlp.routed[i], loads);
}

void Decoder::plan_mlp(const StoredMlp& stored, Mlp& mlp, std::vector<Load>& loads) {
  loads.push_back(matrix_load({&stored.gate}, mlp.gate));
  loads.push_back(matrix_load({&stored.up}, mlp.up));
  loads.push_back(matrix_load({&stored.down}, mlp.down));
}

Decoder::Load Decoder::matrix_load(std::vector<const StoredMatrix*> parts, std::unique_ptr<Matrix>& matrix) {
  return [this, stored = std::move(parts), &matrix] {
    std::vector<LoadedMatrix> loaded(stored.size());
    std::vector<MatrixView> views(stored.size());
    for (size_t i = 0; i < stored.size(); ++i) {
      loaded[i] = stored[i]->read();
      views[i] = loaded[i].view;
    }
    matrix = backend_->load_matrix(views);
  };
}

std::unique_ptr<Vector> Decoder::load_norm(std::vector<float> stored) {
  if (stored.empty()) return nullptr;
  for (float& weight : stored) weight += config_.norm_offset;
  return backend_->load_vector(stored);
}

Tensor& Decoder::forward(const Step& step) {
  backend_->begin_step(step);
  backend_->run_pass([this] { run_pass(); });
  return *logits_;
}

void Decoder::run_pass() {
  backend_->embed(*embedding_, *residual_);
  for (int index = 0; std::cmp_less(index, layers_.size()); ++index) {
    run_attention(index);
    run_mlp(layers_[index]);
  }
  backend_->add_norm(*residual_, branch_.get(), *final_norm_, config_.norm_epsilon, *normed_);
  backend_->linear(*normed_, *head_, *logits_);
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
