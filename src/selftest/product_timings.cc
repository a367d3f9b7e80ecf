#include <fmt/format.h>

#include <set>

#include "backend/host/thread_pool.h"
#include "selftest/random_weights.h"
#include "selftest/timing.h"

namespace dunlin::suite {
namespace {

using m3::kActiveExperts;
using m3::kExpertWidth;
using m3::kHidden;

// With random_weights(), sums are then of about 2.
constexpr float kInputDeviation = 0.1;

// A few random rows, over and over.
Weights repeated_weights(WeightFormat format, int rows, int cols) {
  Random random(12);
  const Weights few = random_weights(random, format, 37, cols);
  Weights weights(format, rows, cols);
  for (const auto part : {&Weights::codes, &Weights::scales}) {
    const std::vector<uint8_t>& from = few.*part;
    std::vector<uint8_t>& to = weights.*part;
    for (size_t at = 0; at < to.size(); at += from.size()) {
      std::copy_n(from.data(), std::min(from.size(), to.size() - at), to.data() + at);
    }
  }
  weights.view.global_scale = few.view.global_scale;
  return weights;
}

double bytes_of(const Weights& weights) { return static_cast<double>(weights.codes.size() + weights.scales.size()); }

void on_loading_threads(const Backend& backend, int count, const std::function<void(int)>& load) {
  host::ThreadPool(backend.loading_threads()).run(count, [&](int index, int /*thread*/) { load(index); });
}

class TimedLinear {
 public:
  TimedLinear(const Rig& rig, WeightFormat format, int outputs, int inputs, int most_rows)
      : rig_(rig),
        outputs_(outputs),
        inputs_(inputs),
        backend_(rig.make(timed_rows_plan(rig, inputs))),
        in_(noise(*backend_, most_rows, inputs, Precision::kOperand, kInputDeviation)),
        out_(backend_->make_tensor(most_rows, outputs)) {
    const Weights weights = repeated_weights(format, outputs, inputs);
    weight_bytes_ = bytes_of(weights);
    copies_.resize(rig.sets_for(weight_bytes_));
    on_loading_threads(*backend_, static_cast<int>(copies_.size()),
                       [&](int copy) { copies_[copy] = backend_->load_matrix({&weights.view, 1}); });
  }

  Timing time(int rows) {
    backend_->begin_step(timed_step(rows));
    const int sets = rows > kLargestTimedBatch ? 1 : static_cast<int>(copies_.size());
    return {rig_.seconds(*backend_, sets, [&](int set) { backend_->linear(*in_, *copies_[set], *out_); }),
            weight_bytes_, 2.0 * rows * outputs_ * inputs_};
  }

 private:
  Rig rig_;
  int outputs_, inputs_;
  double weight_bytes_ = 0;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Tensor> in_, out_;
  std::vector<std::unique_ptr<Matrix>> copies_;
};

// Routed experts with the shared one, which stays in MXFP8 where they are in NVFP4. Rows choose uniformly.
class TimedExperts {
 public:
  TimedExperts(const Rig& rig, WeightFormat format)
      : rig_(rig),
        experts_(rig.is_gpu() ? m3::kExperts : 2 * kActiveExperts),
        backend_(rig.make(timed_rows_plan(rig, kHidden, experts_))),
        in_(noise(*backend_, rig.prefill_rows(), kHidden, Precision::kOperand, kInputDeviation)),
        out_(backend_->make_tensor(rig.prefill_rows(), kHidden)),
        layer_{.routed = std::vector<Mlp>(experts_), .activation = m3::kActivation} {
    routed_bytes_ = load(format, layer_.routed);
    shared_bytes_ = load(format == WeightFormat::kNvfp4 ? WeightFormat::kMxfp8 : format, {&layer_.always, 1});
    layer_.directory = backend_->list_experts(layer_);
  }

  Timing time(int rows) {
    backend_->begin_step(timed_step(rows));
    Random random(13);
    std::vector<Routing> routings(rows == 1 ? 8 : 1);
    double used = 0;
    for (Routing& routing : routings) {
      std::vector<int> chosen;
      for (int row = 0; row < rows; ++row) {
        std::vector<int> own;
        draw_distinct(random, 0, experts_, kActiveExperts, own);
        chosen.insert(chosen.end(), own.begin(), own.end());
      }
      used += static_cast<double>(std::set(chosen.begin(), chosen.end()).size());
      routing = {backend_->make_indices(rows, kActiveExperts), noise(*backend_, rows, kActiveExperts, {})};
      backend_->write(*routing.experts, chosen);
    }
    const int sets = static_cast<int>(routings.size());
    return {rig_.seconds(*backend_, sets, [&](int set) { backend_->experts(*in_, layer_, &routings[set], *out_); }),
            shared_bytes_ + routed_bytes_ * used / sets, 6.0 * rows * (kActiveExperts + 1) * kExpertWidth * kHidden};
  }

 private:
  // Returns the bytes of one.
  double load(WeightFormat format, std::span<Mlp> mlps) {
    const Weights up = repeated_weights(format, kExpertWidth, kHidden);
    const Weights down = repeated_weights(format, kHidden, kExpertWidth);
    const auto matrix = [&](const Weights& weights) { return backend_->load_matrix({&weights.view, 1}); };
    on_loading_threads(*backend_, static_cast<int>(mlps.size()),
                       [&](int index) { mlps[index] = {matrix(up), matrix(up), matrix(down)}; });
    return 2 * bytes_of(up) + bytes_of(down);
  }

  Rig rig_;
  int experts_;
  double routed_bytes_ = 0;
  double shared_bytes_ = 0;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Tensor> in_, out_;
  MlpLayer layer_;
};

class TimedRouter {
 public:
  explicit TimedRouter(const Rig& rig)
      : rig_(rig),
        backend_(rig.make(timed_rows_plan(rig, kHidden, m3::kExperts))),
        in_(noise(*backend_, rig.prefill_rows(), kHidden, Precision::kOperand)),
        routing_{backend_->make_indices(rig.prefill_rows(), kActiveExperts),
                 backend_->make_tensor(rig.prefill_rows(), kActiveExperts)},
        bias_(backend_->load_vector(Random(14).normal(m3::kExperts, 0.002))),
        gates_(rig.sets_for(kGateBytes)) {
    const std::vector<float> gate = Random(15).normal(size_t{m3::kExperts} * kHidden, 0.013);
    for (auto& copy : gates_) copy = backend_->load_router_gate(gate, m3::kExperts);
  }

  Timing time(int rows) {
    backend_->begin_step(timed_step(rows));
    const int sets = rows > kLargestTimedBatch ? 1 : static_cast<int>(gates_.size());
    const auto route = [&](int set) { backend_->route(*in_, {gates_[set].get(), bias_.get(), 2}, routing_); };
    return {rig_.seconds(*backend_, sets, route), kGateBytes + 2.0 * rows * kHidden,
            2.0 * rows * m3::kExperts * kHidden};
  }

 private:
  static constexpr double kGateBytes = 4.0 * m3::kExperts * kHidden;

  Rig rig_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Tensor> in_;
  Routing routing_;
  std::unique_ptr<Vector> bias_;
  std::vector<std::unique_ptr<Vector>> gates_;
};

}  // namespace

void add_product_timings(const Rig& rig, Timings& timings) {
  const int most_rows = rig.prefill_rows();
  const auto add = [&](const std::string& name, const auto& subject, int up_to_rows) {
    for (const int rows : timed_row_counts(rig)) {
      if (rows > up_to_rows) continue;
      timings.emplace_back(fmt::format("{}_{}_rows", name, rows), [=] { return subject().time(rows); });
    }
  };
  const auto add_linear = [&](std::string_view name, WeightFormat format, int outputs, int inputs, int rows) {
    add(fmt::format("linear_{}_{}", name, name_of(format)),
        made_on_demand<TimedLinear>(rig, format, outputs, inputs, rows), rows);
  };
  const HeadColumns columns(m3::kHeads);
  for (const WeightFormat format : kFormats) {
    add_linear("qkv", format, columns.end, kHidden, most_rows);
    add_linear("o", format, kHidden, columns.key, most_rows);
  }
  if (rig.is_gpu()) add_linear("head", WeightFormat::kBf16, m3::kVocabulary, kHidden, kLargestTimedBatch);
  for (const WeightFormat format : kFormats) {
    add(fmt::format("experts_{}", name_of(format)), made_on_demand<TimedExperts>(rig, format), most_rows);
  }
  add("route", made_on_demand<TimedRouter>(rig), most_rows);
}

}  // namespace dunlin::suite
