#include "engine/stepper.h"

#include <exception>
#include <utility>

#include "base/error.h"

namespace dunlin {
namespace {

Update failure(const std::exception& error) { return {.finish = FinishReason::kError, .error = error.what()}; }

}  // namespace

void Stepper::add(RequestId id, Request request) {
  // A request that only scores its prompt has no reply to constrain.
  if (request.constraint && request.max_tokens > 0) constraints_.emplace(id, std::move(request.constraint));
  scheduler_.add(id, std::move(request));
}

void Stepper::cancel(RequestId id) {
  scheduler_.cancel(id);
  constraints_.erase(id);
}

Updates Stepper::run(const std::optional<Step>& step) {
  Updates updates;
  if (step) {
    executor_->launch(*step);
    // A mask depends on the tokens of earlier steps. The device has this step's forward pass to do meanwhile.
    while (scheduler_.steps_in_flight() > 1 && !constrained_rows().empty()) collect(updates);
    executor_->sample(build_masks(updates));
  }
  if (scheduler_.steps_in_flight() >= (step ? executor_->depth() : 1)) collect(updates);
  return updates;
}

std::vector<SamplingRow> Stepper::constrained_rows() const {
  if (constraints_.empty()) return {};
  std::vector<SamplingRow> rows = scheduler_.sampling_rows();
  std::erase_if(rows, [this](const SamplingRow& row) { return !constraints_.contains(row.id); });
  return rows;
}

std::span<const RowMask> Stepper::build_masks(Updates& updates) {
  size_t count = 0;
  for (const auto& [id, row] : constrained_rows()) {
    RowMask& mask = count < masks_.size() ? masks_[count] : masks_.emplace_back();
    mask.row = row;
    mask.words.assign(RowMask::words_for(vocab_size_), 0);
    try {
      if (!constraints_.at(id)->restrict_next(mask.words)) continue;
      if (mask.next_allowed(0) >= vocab_size_) fail("the reply's constraint allows no token");
      ++count;
    } catch (const std::exception& error) {
      cancel(id);
      updates.emplace_back(id, failure(error));
    }
  }
  return std::span(masks_).first(count);
}

void Stepper::collect(Updates& updates) {
  for (auto& [id, update] : scheduler_.complete(executor_->collect())) {
    if (const auto found = constraints_.find(id); found != constraints_.end()) {
      try {
        for (const ScoredToken& scored : update.tokens) found->second->accept(scored.token);
      } catch (const std::exception& error) {
        update = failure(error);
      }
      if (update.finish) cancel(id);
    }
    updates.emplace_back(id, std::move(update));
  }
}

}  // namespace dunlin
