#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

// Passes everything on to `reference`, so that a subclass can spoil one operation.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(const BackendPlan& plan) : shape_(plan.cache.shape()), inner_(reference(plan)) {}

  std::string description() const override { return inner_->description(); }
  std::unique_ptr<Tensor> make_tensor(int rows, int cols, Precision precision) override {
    return inner_->make_tensor(rows, cols, precision);
  }
  std::unique_ptr<Indices> make_indices(int rows, int cols) override { return inner_->make_indices(rows, cols); }
  std::unique_ptr<Vector> load_vector(std::span<const float> values) override { return inner_->load_vector(values); }
  std::unique_ptr<Table> load_table(const MatrixView& view) override { return inner_->load_table(view); }
  std::unique_ptr<Matrix> load_matrix(std::span<const MatrixView> parts) override { return inner_->load_matrix(parts); }
  void begin_step(const Step& step) override { inner_->begin_step(step); }
  void embed(const Table& table, Tensor& out) override { inner_->embed(table, out); }
  void add_norm(Tensor& residual, const Tensor* delta, const Vector& weight, float epsilon, Tensor& out) override {
    inner_->add_norm(residual, delta, weight, epsilon, out);
  }
  void linear(const Tensor& in, const Matrix& matrix, Tensor& out) override { inner_->linear(in, matrix, out); }
  void norm_rotate_store(int layer, const HeadTransform& transform, Tensor& heads) override {
    inner_->norm_rotate_store(layer, transform, heads);
  }
  void select_blocks(int layer, const Tensor& heads, const BlockSelection& rule, Indices& blocks) override {
    inner_->select_blocks(layer, heads, rule, blocks);
  }
  void attend(int layer, const Tensor& heads, const Indices* blocks, Tensor& out) override {
    inner_->attend(layer, heads, blocks, out);
  }
  void route(const Tensor& in, const Router& router, Routing& routing) override { inner_->route(in, router, routing); }
  void experts(const Tensor& in, const MlpLayer& layer, const Routing* routing, Tensor& out) override {
    inner_->experts(in, layer, routing, out);
  }
  void keep_output_rows(std::initializer_list<Tensor*> tensors) override { inner_->keep_output_rows(tensors); }
  void sample(Tensor& logits, std::span<const RowMask> masks) override { inner_->sample(logits, masks); }
  StepResult finish_step() override { return inner_->finish_step(); }
  void write(Tensor& tensor, std::span<const float> values) override { inner_->write(tensor, values); }
  void write(Indices& indices, std::span<const int> values) override { inner_->write(indices, values); }
  std::vector<float> read(const Tensor& tensor) override { return inner_->read(tensor); }
  std::vector<int> read(const Indices& indices) override { return inner_->read(indices); }
  std::vector<float> read_cache(int page, int layer, CachePart part, int head, int token) override {
    return inner_->read_cache(page, layer, part, head, token);
  }

 protected:
  const AttentionShape shape_;
  const std::unique_ptr<Backend> inner_;
};

}  // namespace dunlin::suite
