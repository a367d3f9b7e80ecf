#include "engine/scheduler.h"

#include "base/layer_math.h"
#include "base/numbers.h"

namespace dunlin {

void Scheduler::add(RequestId id, Request request) {
  const int prompt_length = static_cast<int>(request.prompt.size());
  waiting_.emplace(id, Sequence{.request = std::move(request), .prompt_length = prompt_length});
}

void Scheduler::cancel(RequestId id) {
  // Steps run in order, so a later one may reuse the pages and slot even while an earlier one still writes to them.
  if (auto node = running_.extract(id)) release(node.mapped());
  waiting_.erase(id);
}

std::optional<Step> Scheduler::plan() {
  Draft draft{.rows_left = limits_.max_step_rows, .outputs_left = limits_.max_step_outputs};
  std::vector<RequestId> prefilling;
  for (const auto& [id, sequence] : running_) {
    if (sequence.wants_rows() && !sequence.decoding()) prefilling.push_back(id);
  }
  plan_decoding(draft);
  for (const RequestId id : prefilling) {
    if (draft.has_room() && running_.contains(id)) plan_rows(draft, id, running_.at(id));
  }
  admit(draft);
  if (draft.step.segments.empty()) return std::nullopt;
  in_flight_.push_back(std::move(draft.outputs));
  return std::move(draft.step);
}

void Scheduler::plan_decoding(Draft& draft) {
  for (auto& [id, sequence] : running_) {
    if (!draft.has_room()) return;
    if (!sequence.wants_rows() || !sequence.decoding()) continue;
    while (pages_missing(sequence) > pages_.available()) {
      const bool newest = id == running_.rbegin()->first;
      preempt_newest();
      if (newest) return;
    }
    grant_pages(draft, sequence);
    plan_rows(draft, id, sequence);
  }
}

// Strictly in order of arrival, so that a long prompt cannot starve. A sequence gets the pages of its whole prompt at
// once, so that prefills never evict each other.
void Scheduler::admit(Draft& draft) {
  while (draft.has_room() && !waiting_.empty() && slots_.available() > 0) {
    auto& [id, sequence] = *waiting_.begin();
    if (sequence.unseen > 0 || pages_missing(sequence) > pages_.available()) return;
    sequence.slot = slots_.take();
    draft.step.starts.push_back({.slot = sequence.slot,
                                 .tokens = sequence.request.prompt,
                                 .prompt_length = sequence.prompt_length,
                                 .sampling = sequence.request.sampling});
    grant_pages(draft, sequence);
    plan_rows(draft, id, sequence);
    running_.insert(waiting_.extract(waiting_.begin()));
  }
}

void Scheduler::plan_rows(Draft& draft, RequestId id, Sequence& sequence) {
  const int first_output = sequence.scoring() ? sequence.scores_planned : sequence.length() - 1;
  const int end = std::min({sequence.length(), sequence.planned + draft.rows_left, first_output + draft.outputs_left});
  const Segment segment{sequence.slot, end - sequence.planned, std::max(end - first_output, 0)};
  const bool sampled = end == sequence.length();
  const int scores = segment.outputs - (sampled ? 1 : 0);

  draft.step.segments.push_back(segment);
  draft.outputs.push_back({id, scores, sampled});
  draft.rows_left -= segment.rows;
  draft.outputs_left -= segment.outputs;
  sequence.planned = end;
  sequence.scores_planned += scores;
  if (sampled) ++sequence.unseen;
}

int Scheduler::pages_missing(const Sequence& sequence) {
  return divide_up(sequence.length(), kPageTokens) - static_cast<int>(sequence.pages.size());
}

void Scheduler::grant_pages(Draft& draft, Sequence& sequence) {
  while (pages_missing(sequence) > 0) {
    sequence.pages.push_back(pages_.take());
    draft.step.grants.push_back({sequence.slot, sequence.pages.back()});
  }
}

void Scheduler::preempt_newest() {
  auto node = running_.extract(std::prev(running_.end()));
  release(node.mapped());
  waiting_.insert(std::move(node));
  ++preemptions_;
}

void Scheduler::release(Sequence& sequence) {
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pages_.give_back(sequence.pages.back());
  slots_.give_back(std::exchange(sequence.slot, -1));
  sequence.planned = 0;
}

Scheduler::Sequence* Scheduler::find(RequestId id) {
  for (Sequences* sequences : {&running_, &waiting_}) {
    if (const auto found = sequences->find(id); found != sequences->end()) return &found->second;
  }
  return nullptr;
}

std::vector<SamplingRow> Scheduler::sampling_rows() const {
  std::vector<SamplingRow> rows;
  int row = 0;
  for (const PlannedOutputs& planned : in_flight_.back()) {
    row += planned.scores;
    if (planned.sampled) rows.push_back({planned.id, row++});
  }
  return rows;
}

Updates Scheduler::complete(StepResult result) {
  Updates updates;
  std::span rest(result);
  for (const PlannedOutputs& planned : in_flight_.front()) {
    const std::span outputs = rest.first(planned.scores + (planned.sampled ? 1 : 0));
    rest = rest.subspan(outputs.size());
    Sequence* sequence = find(planned.id);
    if (sequence == nullptr) continue;
    Update update = absorb(*sequence, planned, outputs);
    if (update.finish) cancel(planned.id);
    if (update.finish || planned.sampled) updates.emplace_back(planned.id, std::move(update));
  }
  in_flight_.pop_front();
  return updates;
}

Update Scheduler::absorb(Sequence& sequence, const PlannedOutputs& planned, std::span<RowOutput> outputs) {
  if (!std::ranges::all_of(outputs, &RowOutput::finite)) {
    return {.finish = FinishReason::kError,
            .error = "the model produced a non-finite logit; its weights may be damaged, or overflow on this input"};
  }
  for (RowOutput& output : outputs.first(planned.scores)) sequence.prompt_scores.push_back(std::move(output.token));
  if (!planned.sampled) return {};

  Request& request = sequence.request;
  Update update{.prompt_tokens = std::exchange(sequence.prompt_scores, {})};
  const TokenId token = outputs.back().token.token;
  --sequence.unseen;
  request.prompt.push_back(token);
  if (request.max_tokens > 0) update.tokens.push_back(std::move(outputs.back().token));
  if (request.max_tokens > 0 && std::ranges::count(request.sampling.stop_tokens, token) > 0) {
    update.finish = FinishReason::kStop;
  } else if (sequence.reply_length() - sequence.unseen >= request.max_tokens) {
    update.finish = FinishReason::kLength;
  }
  return update;
}

EngineStats Scheduler::stats() const {
  return {static_cast<int>(running_.size()), static_cast<int>(waiting_.size()), limits_.pages - pages_.available(),
          preemptions_};
}

}  // namespace dunlin
