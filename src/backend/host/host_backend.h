#pragma once

#include <algorithm>
#include <deque>

#include "backend/backend.h"
#include "backend/host/buffers.h"
#include "backend/host/memory.h"
#include "backend/host/sampler.h"
#include "backend/host/slots.h"
#include "backend/host/thread_pool.h"
#include "base/numbers.h"

namespace dunlin::host {

// What the back ends that compute on the host have in common: all but the arithmetic.
class HostBackend : public Backend {
 public:
  std::unique_ptr<Tensor> make_tensor(int rows, int cols, Precision precision) override;
  std::unique_ptr<Indices> make_indices(int rows, int cols) override;
  std::unique_ptr<Vector> load_vector(std::span<const float> values) override;
  std::unique_ptr<Table> load_table(const MatrixView& view) override;

  void begin_step(const Step& step) override;
  void embed(const Table& table, Tensor& out) override;
  void norm_rotate_store(int layer, const HeadTransform& transform, Tensor& heads) final;
  void route(const Tensor& in, const Router& router, Routing& routing) override;
  void keep_output_rows(std::initializer_list<Tensor*> tensors) override;
  void sample(Tensor& logits, std::span<const RowMask> masks) override;
  StepResult finish_step() override;

  void write(Tensor& tensor, std::span<const float> values) override;
  void write(Indices& indices, std::span<const int> values) override;
  std::vector<float> read(const Tensor& tensor) override;
  std::vector<int> read(const Indices& indices) override;

 protected:
  HostBackend(const BackendPlan& plan, int threads, LogitMath math);

  // Comes before the first token of a page is stored.
  virtual void begin_page(int /*page*/, int /*layer*/) {}
  virtual void norm_rotate_store_row(int layer, const HeadTransform& transform, const Row& row, float* heads) = 0;
  // logits[row * experts + expert] = gate[expert] . in[row], in float32.
  virtual void router_logits(const Floats& in, std::span<const float> gate, int experts, float* logits) = 0;

  int rows() const { return static_cast<int>(slots_.rows().size()); }
  MatrixView copy_to_arena(const MatrixView& view);

  // Calls body(row) for each row of the step, in tasks large enough to be worth another thread.
  template <class Body>
  void for_each_row(const Body& body) {
    constexpr int kRowsPerTask = 8;
    pool_.run(divide_up(rows(), kRowsPerTask), [&](int task, int) {
      for (int row = task * kRowsPerTask; row < std::min(rows(), (task + 1) * kRowsPerTask); ++row) body(row);
    });
  }

  const BackendPlan plan_;
  Arena arena_;
  ThreadPool pool_;
  Slots slots_;

 private:
  LogitMath math_;
  std::vector<Sampler> samplers_;
  std::vector<float> router_scores_;
  std::deque<StepResult> results_;
};

}  // namespace dunlin::host
