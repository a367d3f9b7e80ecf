#include "backend/cuda/cuda_backend.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/block_selector.h"
#include "backend/cuda/attention/store_heads.h"
#include "backend/cuda/buffers.h"
#include "backend/cuda/products/weight_loader.h"
#include "backend/cuda/row_kernels.h"
#include "backend/cuda/sampling/sampler.h"
#include "backend/cuda/step_queue.h"
#include "backend/cuda/step_state.h"
#include "base/error.h"

namespace dunlin::cuda {
namespace {

void check_cache(const BackendPlan& plan) {
  for (const CachePart part : {CachePart::kKey, CachePart::kIndexKey}) {
    if (plan.cache.format(part) == CacheFormat::kFloat32) fail("a GPU keeps its cache in bfloat16 or fp8, not float32");
  }
  const int head_dim = plan.cache.shape().head_dim;
  if (head_dim != 64 && head_dim != 128) fail("a GPU runs heads of 64 or 128 channels, not of {}", head_dim);
}

// All that a plan takes from the arena, which may be a counting one.
struct Parts {
  Parts(const Chip& chip, FastPaths paths, const BackendPlan& plan, Arena& arena)
      : step(plan, arena),
        sampler(chip, plan, arena),
        products(chip, paths, plan, arena),
        attention(chip, paths, plan, arena),
        selector(chip, paths, plan, arena),
        table_bytes(step.most_table_bytes() + sampler.most_table_bytes()),
        tables(arena.allocate<uint8_t>(table_bytes)),
        masks(arena.allocate<uint8_t>(sampler.most_mask_bytes())),
        pages(arena.allocate<uint8_t>(plan.pages * plan.cache.page_bytes())) {
    check_cache(plan);
  }

  StepState step;
  Sampler sampler;
  Products products;
  Attention attention;
  BlockSelector selector;
  size_t table_bytes;
  uint8_t* tables;
  uint8_t* masks;
  uint8_t* pages;
};

Chip narrowed(Chip chip, const BackendOptions& options) {
  chip.multiprocessors = std::min(chip.multiprocessors, options.multiprocessors);
  return chip;
}

Arena& reserved(Arena& arena, uint64_t bytes) {
  if (bytes > 0) arena.reserve(bytes);
  return arena;
}

const float* values_of(const Vector* vector) { return vector != nullptr ? on_device(*vector).values : nullptr; }

PackedMlp packed(const Mlp& mlp) {
  if (mlp.gate == nullptr) return {};
  const PackedMatrix& gate = DeviceMatrix::of(*mlp.gate);
  const PackedMatrix& up = DeviceMatrix::of(*mlp.up);
  const PackedMatrix& down = DeviceMatrix::of(*mlp.down);
  return {gate.parts[0], up.parts[0], down.parts[0], std::max(gate.input_scale, up.input_scale), down.input_scale};
}

class CudaBackend final : public DeviceBackend {
 public:
  // The calling thread has chosen the device.
  CudaBackend(int device, const BackendPlan& plan, const BackendOptions& options)
      : device_(device),
        chip_(narrowed(describe_device(device), options)),
        plan_(plan),
        options_(options),
        parts_(chip_, options.paths, plan, reserved(arena_, options.reserved_bytes)),
        queue_(stream_, {parts_.tables, parts_.table_bytes}, parts_.step.most_changes() + parts_.sampler.most_changes(),
               {parts_.masks, parts_.sampler.most_mask_bytes()}, plan.max_outputs) {}

  ~CudaBackend() override {
    try {
      use_device(device_);
      finish_loading();
      stream_.wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed device runs nothing more
    }
  }

  std::string description() const override {
    return fmt::format("cuda:{} ({}, sm_{})", device_, chip_.name, chip_.architecture);
  }

  std::unique_ptr<Tensor> make_tensor(int rows, int cols, Precision precision) override {
    use_device(device_);
    return std::make_unique<DeviceTensor>(rows, cols, precision, arena_);
  }

  std::unique_ptr<Indices> make_indices(int rows, int cols) override {
    use_device(device_);
    return std::make_unique<DeviceIndices>(rows, cols, arena_);
  }

  std::unique_ptr<Vector> load_vector(std::span<const float> values) override {
    use_device(device_);
    auto vector = std::make_unique<DeviceVector>(static_cast<int>(values.size()), arena_);
    copy_in(vector->values, values);
    return vector;
  }

  std::unique_ptr<Table> load_table(const MatrixView& view) override {
    WeightLoader& loader = start_loading();
    auto table = std::make_unique<DeviceTable>(view, arena_);
    loader.upload(table->codes, view.codes, table->code_bytes);
    if (table->scale_bytes > 0) loader.upload(table->scales, view.scales, table->scale_bytes);
    return table;
  }

  std::unique_ptr<Matrix> load_matrix(std::span<const MatrixView> parts) override {
    return std::make_unique<DeviceMatrix>(start_loading().pack(parts));
  }

  std::unique_ptr<Vector> load_router_gate(std::span<const float> values, int experts) override {
    return std::make_unique<DeviceGate>(start_loading().pack_router(values, experts));
  }

  std::unique_ptr<Directory> list_experts(const MlpLayer& layer) override {
    use_device(device_);
    std::vector<PackedMlp> routed(layer.routed.size());
    std::ranges::transform(layer.routed, routed.begin(), packed);
    return std::make_unique<DeviceDirectory>(make_directory(packed(layer.always), routed, layer.activation, arena_));
  }

  int loading_threads() const override { return options_.loading_threads; }
  int depth() const override { return StepQueue::kDepth; }

  void record_pass(const std::function<void()>& pass) override {
    const auto begin_padding = [this](int rows) {
      prepare();
      StepPacket& packet = queue_.spare_packet();
      parts_.step.begin_padding(rows, packet);
      packet.send();
    };
    // Whatever the kernels cannot do shows now, with or without graphs.
    begin_padding(1);
    run_eagerly(pass);
    for (int batch = 1; batch <= std::min(options_.largest_graph, parts_.step.largest_batch()); ++batch) {
      batch = parts_.step.padded_batch(batch);
      begin_padding(batch);
      graphs_[batch] = stream_.capture([&] { run_eagerly(pass); });
    }
    stream_.wait();
  }

  void run_pass(const std::function<void()>& pass) override {
    prepare();
    const StepShape step = parts_.step.shape();
    const auto graph = graphs_.find(step.view.rows);
    if (!step.decoding || !parts_.step.all_rows_are_outputs() || graph == graphs_.end()) return run_eagerly(pass);
    stream_.replay(graph->second);
  }

  void begin_step(const Step& step) override {
    prepare();
    StepPacket& packet = queue_.begin();
    parts_.step.begin(step, packet);
    parts_.sampler.begin(stream_, step.starts, parts_.step.outputs(), packet);
    packet.send();
  }

  void embed(const Table& table, Tensor& out) override {
    if (!prepare()) return;
    cuda::embed(stream_, shape().view, parts_.step.tokens(), static_cast<const DeviceTable&>(table).view, floats(out));
  }

  void add_norm(Tensor& residual, const Tensor* delta, const Vector& weight, float epsilon, Tensor& out) override {
    const Summands summands = delta != nullptr ? take_summands(*delta) : Summands{.planes = 0};
    if (!prepare()) return;
    cuda::add_norm(stream_, chip_,
                   {shape().view.rows, floats(residual), summands, values_of(&weight), epsilon, on_device(out).floats,
                    on_device(out).operands});
  }

  void linear(const Tensor& in, const Matrix& matrix, Tensor& out) override {
    take_summands(out);  // it is about to be overwritten
    if (!prepare()) return;
    defer(parts_.products.linear(stream_, shape(), operands(in), DeviceMatrix::of(matrix), floats(out)), floats(out));
  }

  void norm_rotate_store(int layer, const HeadTransform& transform, Tensor& heads) override {
    const Summands projection = take_summands(heads);
    if (!prepare()) return;
    const HeadWeights weights{values_of(transform.query_norm),
                              values_of(transform.key_norm),
                              values_of(transform.index_query_norm),
                              values_of(transform.index_key_norm),
                              transform.epsilon,
                              values_of(transform.rotary_frequencies),
                              on_device(*transform.rotary_frequencies).count};
    cuda::norm_rotate_store(stream_, shape(), cache(layer), weights, projection, floats(heads));
  }

  void select_blocks(int layer, const Tensor& heads, const BlockSelection& rule, Indices& blocks) override {
    if (prepare()) parts_.selector.select(stream_, shape(), cache(layer), floats(heads), rule, integers(blocks));
  }

  void attend(int layer, const Tensor& heads, const Indices* blocks, Tensor& out) override {
    if (!prepare()) return;
    parts_.attention.attend(stream_, shape(), cache(layer), floats(heads),
                            blocks != nullptr ? integers(*blocks) : IndexRows{}, operands(out));
  }

  void route(const Tensor& in, const Router& router, Routing& routing) override {
    if (!prepare()) return;
    const DeviceVector& bias = on_device(*router.bias);
    parts_.products.route(stream_, shape(), operands(in), DeviceGate::of(*router.gate), bias.values, bias.count,
                          router.scale, integers(*routing.experts), floats(*routing.weights));
  }

  void experts(const Tensor& in, const MlpLayer& layer, const Routing* routing, Tensor& out) override {
    take_summands(out);  // it is about to be overwritten
    if (!prepare()) return;
    const IndexRows chosen = routing != nullptr ? integers(*routing->experts) : IndexRows{};
    const FloatRows weights = routing != nullptr ? floats(*routing->weights) : FloatRows{};
    const MlpDirectory& directory = DeviceDirectory::of(*layer.directory);
    defer(parts_.products.experts(stream_, shape(), operands(in), directory, chosen, weights, floats(out)),
          floats(out));
  }

  void keep_output_rows(std::initializer_list<Tensor*> tensors) override {
    prepare();
    // What is left may be one row for each sequence, and kernels then take earlier positions to be stored already.
    if (!parts_.step.all_rows_are_outputs()) stream_.separate();
    const RowMoves moves = parts_.step.keep_output_rows();
    for (const Tensor* tensor : tensors) {
      const auto move = [&](auto rows) {
        if (rows.data != nullptr) move_rows(stream_, moves, rows.data, rows.stride * sizeof(*rows.data));
      };
      move(on_device(*tensor).floats);
      move(on_device(*tensor).operands);
    }
  }

  void sample(Tensor& logits, std::span<const RowMask> masks) override {
    prepare();
    if (!parts_.step.all_rows_are_outputs()) throw std::logic_error("only output rows can be sampled");
    if (!masks.empty()) parts_.sampler.send_masks(masks, queue_.mask_packet());
    parts_.sampler.sample(stream_, floats(logits), shape().view.damaged, parts_.step.tokens().last_sampled,
                          queue_.results());
    parts_.step.note_sampled();
    queue_.end(parts_.step.real_rows());
  }

  StepResult finish_step() override {
    use_device(device_);
    return queue_.finish();
  }

  void write(Tensor& tensor, std::span<const float> values) override {
    prepare();
    write_rows(on_device(tensor).floats, values, std::identity());
    write_rows(on_device(tensor).operands, values, float_to_bf16);
  }

  void write(Indices& indices, std::span<const int> values) override {
    prepare();
    copy_in(integers(indices).data, values);
  }

  std::vector<float> read(const Tensor& tensor) override {
    prepare();
    if (on_device(tensor).operands.data != nullptr) return read_rows<float>(operands(tensor), bf16_to_float);
    return read_rows<float>(floats(tensor), std::identity());
  }

  std::vector<int> read(const Indices& indices) override {
    prepare();
    return read_rows<int>(integers(indices), std::identity());
  }

  std::vector<float> read_cache(int page, int layer, CachePart part, int head, int token) override {
    prepare();
    return read_cached_head(stream_, cache(layer), page, part, head, token);
  }

  uint64_t used_bytes() const override { return arena_.used_bytes(); }

  float milliseconds(const std::function<void()>& work) override {
    prepare();
    Event start;
    Event end;
    stream_.mark(start);
    work();
    stream_.mark(end);
    end.wait();
    return end.milliseconds_since(start);
  }

  float replayed_milliseconds(const std::function<void()>& operations, int replays) override {
    prepare();
    const Graph graph = stream_.capture(operations);
    // Adding up the last product is not part of the time, but must follow it.
    const std::optional<Deferred> last = std::exchange(deferred_, {});
    stream_.replay(graph);
    const float total = milliseconds([&] {
      for (int i = 0; i < replays; ++i) stream_.replay(graph);
    });
    deferred_ = last;
    return total / static_cast<float>(replays);
  }

 private:
  // The last product, while nothing has added its planes.
  struct Deferred {
    Summands summands;
    FloatRows out;
  };

  StepShape shape() const { return parts_.step.shape(); }
  LayerCache cache(int layer) const { return {plan_.cache, parts_.pages, layer}; }

  WeightLoader& start_loading() {
    use_device(device_);
    std::call_once(loader_made_, [this] { loader_.emplace(device_, options_.loading_threads, arena_); });
    loading_ = true;
    return *loader_;
  }

  void finish_loading() {
    if (loading_.exchange(false)) loader_->finish();
  }

  // Comes before each operation, so that all weights and tensors are complete. False if the step has no rows.
  bool prepare() {
    use_device(device_);
    finish_loading();
    if (const auto deferred = std::exchange(deferred_, {})) {
      add_planes(stream_, shape().view.rows, deferred->summands, deferred->out);
    }
    return shape().view.rows > 0;
  }

  void defer(const Summands& summands, FloatRows out) {
    if (summands.planes > 1 || summands.first.data != out.data) deferred_ = {summands, out};
  }

  // For an operation that adds the planes itself.
  Summands take_summands(const Tensor& tensor) {
    if (!deferred_ || deferred_->out.data != floats(tensor).data) return {floats(tensor)};
    return std::exchange(deferred_, {})->summands;
  }

  void run_eagerly(const std::function<void()>& pass) {
    pass();
    prepare();
  }

  template <class T>
  void copy_in(T* place, std::span<const T> values) {
    if (!values.empty()) stream_.copy(place, values.data(), values.size_bytes());
  }

  template <class T, class Convert>
  void write_rows(Rows<T> rows, std::span<const float> values, Convert convert) {
    if (rows.data == nullptr) return;
    std::vector<T> strided(values.size() / rows.cols * rows.stride);
    for (size_t row = 0; row < values.size() / rows.cols; ++row) {
      std::ranges::transform(values.subspan(row * rows.cols, rows.cols), &strided[row * rows.stride], convert);
    }
    copy_in<T>(rows.data, strided);
  }

  template <class Value, class T, class Convert>
  std::vector<Value> read_rows(Rows<T> rows, Convert convert) {
    const size_t count = parts_.step.real_rows();
    std::vector<T> strided(count * rows.stride);
    if (strided.empty()) return {};
    stream_.copy(strided.data(), rows.data, strided.size() * sizeof(T));
    stream_.wait();
    std::vector<Value> values(count * rows.cols);
    for (size_t row = 0; row < count; ++row) {
      std::ranges::transform(std::span(strided).subspan(row * rows.stride, rows.cols), &values[row * rows.cols],
                             convert);
    }
    return values;
  }

  const int device_;
  const Chip chip_;
  const BackendPlan plan_;
  const BackendOptions options_;
  Arena arena_;
  Stream stream_;
  Parts parts_;
  StepQueue queue_;
  std::map<int, Graph> graphs_;  // by padded rows
  std::optional<Deferred> deferred_;

  // Pinning its buffers takes time, which a back end without weights need not spend.
  std::optional<WeightLoader> loader_;
  std::once_flag loader_made_;
  std::atomic<bool> loading_ = false;
};

}  // namespace

std::unique_ptr<DeviceBackend> make_cuda_backend(int device, const BackendPlan& plan, const BackendOptions& options) {
  use_device(device);
  return std::make_unique<CudaBackend>(device, plan, options);
}

uint64_t cuda_backend_bytes(const Chip& chip, const BackendPlan& plan, const BackendOptions& options) {
  Arena arena(Arena::Kind::kCounting);
  const Parts parts(narrowed(chip, options), options.paths, plan, arena);
  return arena.used_bytes() + WeightLoader::device_bytes(options.loading_threads);
}

}  // namespace dunlin::cuda
