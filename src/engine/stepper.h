#pragma once

#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/executor.h"
#include "engine/scheduler.h"

namespace dunlin {

// Takes the scheduler's steps through an executor, and holds each reply to its constraint. It has no thread.
class Stepper {
 public:
  Stepper(std::unique_ptr<Executor> executor, const EngineLimits& limits)
      : vocab_size_(limits.vocab_size), executor_(std::move(executor)), scheduler_(limits) {}

  // Ids rise with arrival.
  void add(RequestId id, Request request);
  void cancel(RequestId id);

  // Call these in turn. The second launches what the first planned, and collects the steps that are due.
  std::optional<Step> plan() { return scheduler_.plan(); }
  Updates run(const std::optional<Step>& step);

  bool idle() const { return scheduler_.idle(); }
  EngineStats stats() const { return scheduler_.stats(); }

 private:
  std::vector<SamplingRow> constrained_rows() const;
  std::span<const RowMask> build_masks(Updates& updates);
  void collect(Updates& updates);

  int vocab_size_;
  std::unique_ptr<Executor> executor_;
  Scheduler scheduler_;
  std::unordered_map<RequestId, std::shared_ptr<TokenConstraint>> constraints_;  // of replies that have not ended
  std::vector<RowMask> masks_;                                                   // kept for their memory
};

}  // namespace dunlin
