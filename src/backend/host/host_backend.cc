#include "backend/host/host_backend.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <utility>

namespace dunlin::host {
namespace {

template <class T, class Handle>
void copy_in(const Grid<T, Handle>& grid, std::span<const T> values) {
  for (size_t row = 0; row * grid.cols < values.size(); ++row) {
    std::ranges::copy(values.subspan(row * grid.cols, grid.cols), grid.row(row));
  }
}

template <class T, class Handle>
std::vector<T> copy_out(const Grid<T, Handle>& grid, int rows) {
  std::vector<T> values;
  for (int row = 0; row < rows; ++row) values.insert(values.end(), grid.row(row), grid.row(row) + grid.cols);
  return values;
}

// The bias only chooses; ties go to the lower expert.
void choose_experts(std::span<float> scores, std::span<const float> bias, float scale, std::span<int> chosen,
                    std::span<float> weights) {
  for (float& score : scores) score = 1 / (1 + std::exp(-score));
  float total = 0;
  for (size_t rank = 0; rank < chosen.size(); ++rank) {
    const std::span taken = chosen.first(rank);
    int best = -1;
    for (int expert = 0; std::cmp_less(expert, scores.size()); ++expert) {
      const bool better = best < 0 || scores[expert] + bias[expert] > scores[best] + bias[best];
      if (better && std::ranges::find(taken, expert) == taken.end()) best = expert;
    }
    chosen[rank] = best;
    total += scores[best];
  }
  // A NaN never wins a comparison, and must not get lost that way.
  if (std::ranges::any_of(scores, [](float score) { return std::isnan(score); })) total = NAN;
  for (size_t rank = 0; rank < chosen.size(); ++rank) weights[rank] = scale * (scores[chosen[rank]] / total);
}

}  // namespace

HostBackend::HostBackend(const BackendPlan& plan, int threads, LogitMath math)
    : plan_(plan), pool_(threads), slots_(plan.slots), math_(math), samplers_(threads, Sampler(math)) {}

std::unique_ptr<Tensor> HostBackend::make_tensor(int rows, int cols, Precision /*precision*/) {
  // Kernels may write whole tiles of 64, and one more cache line keeps the rows of a column out of one cache set.
  const size_t stride = round_up(cols, 64) + 16;
  return std::make_unique<Floats>(arena_.allocate<float>(rows * stride), cols, stride);
}

std::unique_ptr<Indices> HostBackend::make_indices(int rows, int cols) {
  return std::make_unique<Integers>(arena_.allocate<int>(static_cast<size_t>(rows) * cols), cols, cols);
}

std::unique_ptr<Vector> HostBackend::load_vector(std::span<const float> values) {
  auto vector = std::make_unique<Parameters>();
  vector->values.assign(values.begin(), values.end());
  return vector;
}

std::unique_ptr<Table> HostBackend::load_table(const MatrixView& view) {
  auto table = std::make_unique<RowTable>();
  table->view = copy_to_arena(view);
  return table;
}

MatrixView HostBackend::copy_to_arena(const MatrixView& view) {
  const auto copy = [&](const uint8_t* source, size_t bytes) {
    constexpr size_t kPiece = size_t{4} << 20;
    uint8_t* target = arena_.allocate(bytes);
    pool_.run(static_cast<int>(divide_up(bytes, kPiece)), [&](size_t piece, int) {
      std::memcpy(target + piece * kPiece, source + piece * kPiece, std::min(kPiece, bytes - piece * kPiece));
    });
    return target;
  };
  MatrixView owned = view;
  owned.codes = copy(view.codes, view.rows * code_bytes_per_row(view.format, view.cols));
  owned.scales = copy(view.scales, view.rows * scale_bytes_per_row(view.format, view.cols));
  return owned;
}

void HostBackend::begin_step(const Step& step) {
  slots_.begin_step(step);
  results_.emplace_back();
}

void HostBackend::embed(const Table& table, Tensor& out) {
  for_each_row([&](int row) {
    const auto [slot, position] = slots_.rows()[row];
    static_cast<const RowTable&>(table).view.decode_row(slot->tokens[position], floats(out).span(row));
  });
}

void HostBackend::norm_rotate_store(int layer, const HeadTransform& transform, Tensor& heads) {
  for (const Row& row : slots_.rows()) {
    if (row.position % kPageTokens == 0) begin_page(row.slot->pages[row.position / kPageTokens], layer);
  }
  const HeadColumns columns(plan_.cache.shape());
  const int width = transform.index_key_norm != nullptr ? columns.end : columns.index_query;
  for_each_row([&](int index) {
    const Row& row = slots_.rows()[index];
    norm_rotate_store_row(layer, transform, row, floats(heads).row(index));
    // An FP8 cache, or the choice of blocks, could hide this from the logits.
    if (std::isnan(math_.maximum(floats(heads).row(index), width))) std::atomic_ref(row.slot->damaged) = true;
  });
}

void HostBackend::route(const Tensor& in, const Router& router, Routing& routing) {
  const size_t experts = parameters(*router.bias).size();
  router_scores_.resize(rows() * experts);
  router_logits(floats(in), parameters(*router.gate), static_cast<int>(experts), router_scores_.data());
  for_each_row([&](int row) {
    choose_experts(std::span(router_scores_).subspan(row * experts, experts), parameters(*router.bias), router.scale,
                   integers(*routing.experts).span(row), floats(*routing.weights).span(row));
  });
}

void HostBackend::keep_output_rows(std::initializer_list<Tensor*> tensors) {
  const std::vector<int> kept = slots_.keep_output_rows();
  for (const Tensor* tensor : tensors) {
    for (int row = 0; row < rows(); ++row) {
      if (kept[row] != row) std::ranges::copy(floats(*tensor).span(kept[row]), floats(*tensor).row(row));
    }
  }
}

void HostBackend::sample(Tensor& logits, std::span<const RowMask> masks) {
  std::vector<const RowMask*> mask_of(rows());
  for (const RowMask& mask : masks) mask_of.at(mask.row) = &mask;
  StepResult& result = results_.back();
  result.resize(rows());
  pool_.run(rows(), [&](int row, int thread) {
    const auto [slot, position] = slots_.rows()[row];
    result[row] = samplers_[thread].next(floats(logits).span(row), *slot, position, mask_of[row]);
  });
  for (int row = 0; row < rows(); ++row) {
    const auto [slot, position] = slots_.rows()[row];
    if (std::cmp_equal(position + 1, slot->tokens.size())) slot->append(result[row].token.token);
  }
}

StepResult HostBackend::finish_step() {
  StepResult result = std::move(results_.front());
  results_.pop_front();
  return result;
}

void HostBackend::write(Tensor& tensor, std::span<const float> values) { copy_in(floats(tensor), values); }
void HostBackend::write(Indices& indices, std::span<const int> values) { copy_in(integers(indices), values); }
std::vector<float> HostBackend::read(const Tensor& tensor) { return copy_out(floats(tensor), rows()); }
std::vector<int> HostBackend::read(const Indices& indices) { return copy_out(integers(indices), rows()); }

}  // namespace dunlin::host
