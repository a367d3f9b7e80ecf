#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backend/step.h"
#include "engine/id_pool.h"
#include "engine/request.h"

namespace dunlin {

using Updates = std::vector<std::pair<RequestId, Update>>;

// An output row of a step that samples a token for a request.
struct SamplingRow {
  RequestId id;
  int row;
};

// Decides what each step computes: first a row for every sequence that is decoding, then chunks of prompts, oldest
// first. When pages run out the newest sequence is preempted, and later recomputed.
//
// It is a pure state machine, without threads, clock or device. Several steps may be planned before the first is
// completed.
class Scheduler {
 public:
  explicit Scheduler(const EngineLimits& limits)
      : limits_(limits), pages_(limits.pages), slots_(limits.max_sequences) {}

  // Ids rise with arrival.
  void add(RequestId id, Request request);
  void cancel(RequestId id);

  // Nothing, if no work can start before a planned step completes.
  std::optional<Step> plan();
  // Of the newest planned step. A request may have ended since.
  std::vector<SamplingRow> sampling_rows() const;
  // Takes the result of the oldest planned step.
  Updates complete(StepResult result);

  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  bool idle() const { return running_.empty() && waiting_.empty() && in_flight_.empty(); }
  EngineStats stats() const;

 private:
  struct Sequence {
    Request request;  // its prompt grows by each token of the reply
    int prompt_length = 0;
    int unseen = 0;  // tokens that planned steps will sample
    int scores_planned = 0;
    std::vector<ScoredToken> prompt_scores;

    int slot = -1;
    std::vector<int> pages;
    int planned = 0;  // positions

    int length() const { return static_cast<int>(request.prompt.size()) + unseen; }
    int reply_length() const { return length() - prompt_length; }
    bool wants_rows() const { return reply_length() < std::max(request.max_tokens, 1); }
    bool decoding() const { return reply_length() > 0 && planned + 1 == length(); }
    bool scoring() const {
      return request.sampling.prompt_logprobs != kNoLogprobs && scores_planned + 1 < prompt_length;
    }
  };

  struct PlannedOutputs {
    RequestId id;
    int scores;
    bool sampled;
  };

  struct Draft {
    Step step;
    std::vector<PlannedOutputs> outputs;
    int rows_left;
    int outputs_left;

    bool has_room() const { return rows_left > 0 && outputs_left > 0; }
  };

  using Sequences = std::map<RequestId, Sequence>;

  void plan_decoding(Draft& draft);
  void admit(Draft& draft);
  void plan_rows(Draft& draft, RequestId id, Sequence& sequence);
  void grant_pages(Draft& draft, Sequence& sequence);
  static int pages_missing(const Sequence& sequence);
  void preempt_newest();
  void release(Sequence& sequence);
  Sequence* find(RequestId id);
  static Update absorb(Sequence& sequence, const PlannedOutputs& planned, std::span<RowOutput> outputs);

  EngineLimits limits_;
  IdPool pages_;
  IdPool slots_;
  Sequences running_;
  Sequences waiting_;
  std::deque<std::vector<PlannedOutputs>> in_flight_;
  uint64_t preemptions_ = 0;
};

}  // namespace dunlin
