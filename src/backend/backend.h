#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/cache_layout.h"
#include "backend/row_mask.h"
#include "backend/step.h"
#include "base/layer_math.h"
#include "base/matrix.h"

namespace dunlin {

// Something in a back end's memory, in that back end's layout. Only the back end that made it can look inside.
template <class Kind>
class Opaque {
 public:
  virtual ~Opaque() = default;
};

using Tensor = Opaque<struct TensorKind>;    // activations: a row of numbers for each row of the step
using Indices = Opaque<struct IndicesKind>;  // the same, of integers
using Vector = Opaque<struct VectorKind>;    // float32 parameters
using Table = Opaque<struct TableKind>;      // weights that are read by row
using Matrix = Opaque<struct MatrixKind>;    // weights packed for products

using Directory = Opaque<struct DirectoryKind>;  // where a layer's experts are

// Only products read an operand, so a back end may keep it in the format that they round to.
enum class Precision { kFloat32, kOperand };

constexpr int kNoBlock = -1;

// The sizes that a back end allocates for, once.
struct BackendPlan {
  CacheLayout cache;
  int pages = 0;
  int slots = 0;
  int max_rows = 0;
  int max_input_width = 0;  // of any matrix outside the MLPs, and of their gates
  int max_mlp_width = 0;    // of all the MLPs and experts that one row goes through in a layer, together
  int active_experts = 0;
  int experts = 0;
  int max_tokens = 0;   // of one sequence
  int max_outputs = 0;  // rows of a step that get logits
  int vocabulary = 0;
  int top_blocks = 0;
};

// Where each part starts in a row of the fused attention projection. Only sparse layers have the index parts.
struct HeadColumns {
  explicit HeadColumns(const AttentionShape& shape)
      : key(shape.query_heads * shape.head_dim),
        value(key + shape.kv_heads * shape.head_dim),
        index_query(value + shape.kv_heads * shape.head_dim),
        index_key(index_query + shape.kv_heads * shape.head_dim),
        end(index_key + shape.head_dim) {}

  int key, value, index_query, index_key, end;
};

// A null weight means no norm. Index heads are processed only if they have norms.
struct HeadTransform {
  const Vector* query_norm = nullptr;
  const Vector* key_norm = nullptr;
  const Vector* index_query_norm = nullptr;
  const Vector* index_key_norm = nullptr;
  float epsilon = 0;
  const Vector* rotary_frequencies = nullptr;
};

struct Router {
  const Vector* gate = nullptr;  // from load_router_gate
  const Vector* bias = nullptr;
  float scale = 1;
};

struct Mlp {
  std::unique_ptr<Matrix> gate, up, down;
};

struct MlpLayer {
  Mlp always;  // the dense MLP or the shared expert; null matrices if there is none
  std::vector<Mlp> routed;
  GatedActivation activation;
  std::unique_ptr<Directory> directory;  // from list_experts
};

// For each row, the experts that it goes through and the weight of each.
struct Routing {
  std::unique_ptr<Indices> experts;
  std::unique_ptr<Tensor> weights;
};

// The operations of the model. Between begin_step and finish_step they act on the rows of that step, in order, and
// return nothing to the host, so a device can queue them all.
class Backend {
 public:
  virtual ~Backend() = default;

  // For the log: "cpu (AVX2, 8 threads)".
  virtual std::string description() const = 0;

  virtual std::unique_ptr<Tensor> make_tensor(int rows, int cols, Precision precision = Precision::kFloat32) = 0;
  virtual std::unique_ptr<Indices> make_indices(int rows, int cols) = 0;
  virtual std::unique_ptr<Vector> load_vector(std::span<const float> values) = 0;
  virtual std::unique_ptr<Table> load_table(const MatrixView& view) = 0;
  // Stacks the rows of the parts, which may differ in format. All but the last have a multiple of 64 rows.
  virtual std::unique_ptr<Matrix> load_matrix(std::span<const MatrixView> parts) = 0;
  // [experts, hidden], kept exactly.
  virtual std::unique_ptr<Vector> load_router_gate(std::span<const float> values, int /*experts*/) {
    return load_vector(values);
  }
  virtual std::unique_ptr<Directory> list_experts(const MlpLayer& /*layer*/) { return nullptr; }
  // How many threads may load tables, matrices and router gates at once.
  virtual int loading_threads() const { return 1; }

  // How many steps are worth beginning before the first is finished. A host back end computes inside each call, so
  // there a second step would only delay the tokens of the first.
  virtual int depth() const { return 1; }
  // A pass is the model's operations from embed to the logits, always the same. A back end may record them here, for
  // the steps it chooses, and replay them in run_pass.
  virtual void record_pass(const std::function<void()>& /*pass*/) {}
  virtual void run_pass(const std::function<void()>& pass) { pass(); }

  virtual void begin_step(const Step& step) = 0;
  virtual void embed(const Table& table, Tensor& out) = 0;
  // residual += delta, if there is one; out = residual / rms(residual) * weight. May use up the delta.
  virtual void add_norm(Tensor& residual, const Tensor* delta, const Vector& weight, float epsilon, Tensor& out) = 0;
  virtual void linear(const Tensor& in, const Matrix& matrix, Tensor& out) = 0;
  // Norms and rotates the queries of `heads` in place, and puts its keys and values in the cache.
  virtual void norm_rotate_store(int layer, const HeadTransform& transform, Tensor& heads) = 0;
  // Writes top_blocks entries for each KV head: block numbers in rising order, then kNoBlock.
  virtual void select_blocks(int layer, const Tensor& heads, const BlockSelection& rule, Indices& blocks) = 0;
  // Causal attention over the selected blocks, or over all of them if `blocks` is null.
  virtual void attend(int layer, const Tensor& heads, const Indices* blocks, Tensor& out) = 0;
  // Chooses as many experts as `routing` has columns, best first.
  virtual void route(const Tensor& in, const Router& router, Routing& routing) = 0;
  // `routing` is null for a dense layer.
  virtual void experts(const Tensor& in, const MlpLayer& layer, const Routing* routing, Tensor& out) = 0;
  // Drops the rows that get no logits, from these tensors and from the rest of the step.
  virtual void keep_output_rows(std::initializer_list<Tensor*> tensors) = 0;
  // May overwrite the logits. A row has at most one mask. Earlier steps may be finished just before this.
  virtual void sample(Tensor& logits, std::span<const RowMask> masks = {}) = 0;
  // Waits for the oldest unfinished step.
  virtual StepResult finish_step() = 0;

  // Copies to and from the host, for checks: the rows of the current step, densely.
  virtual void write(Tensor& tensor, std::span<const float> values) = 0;
  virtual void write(Indices& indices, std::span<const int> values) = 0;
  virtual std::vector<float> read(const Tensor& tensor) = 0;
  virtual std::vector<int> read(const Indices& indices) = 0;
  virtual std::vector<float> read_cache(int page, int layer, CachePart part, int head, int token) = 0;
};

}  // namespace dunlin
