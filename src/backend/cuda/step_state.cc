#include "backend/cuda/step_state.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "backend/cuda/buffers.h"
#include "base/numbers.h"

namespace dunlin::cuda {

StepState::StepState(const BackendPlan& plan, Arena& arena)
    : max_rows_(plan.max_rows),
      largest_batch_(std::min(plan.max_rows, plan.slots)),
      pages_per_slot_(divide_up(plan.max_tokens, kPageTokens)),
      page_tables_(arena.zeros<int>(size_t{1} * plan.slots * pages_per_slot_)),
      damaged_(arena.allocate<int>(plan.slots)),
      tokens_{.last_sampled = arena.allocate<TokenId>(plan.slots)},
      slots_(plan.slots) {}

size_t StepState::most_table_bytes() const {
  const size_t row_bytes = sizeof(RowPlace) + sizeof(int);  // and its token, or its source
  return 2 * (padded_rows(max_rows_) * row_bytes + largest_batch_ * sizeof(RowRun));
}

// vLLM's sizes.
int StepState::padded_batch(int sequences) const {
  const int padded = sequences <= 8 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(sequences)))
                                    : round_up(sequences, sequences <= 256 ? 8 : kRowMultiple);
  return std::min(padded, largest_batch_);
}

void StepState::Layout::add_run(int slot, int rows, int first_position) {
  runs.push_back({slot, static_cast<int>(places.size()), rows, first_position});
  for (int row = 0; row < rows; ++row) places.push_back({slot, first_position + row});
  if (slot != kNoSlot) real_rows += rows;
}

void StepState::apply_changes(const Step& step, StepPacket& packet) {
  for (const SlotStart& start : step.starts) {
    slots_.at(start.slot) = {start.tokens, start.prompt_length, static_cast<int>(start.tokens.size()), start.cached};
    packet.change(damaged_ + start.slot, 0);
  }
  for (const PageGrant& grant : step.grants) {
    const int index = slots_.at(grant.slot).pages++;
    if (index >= pages_per_slot_) throw std::logic_error("a sequence is longer than planned");
    packet.change(page_tables_ + size_t{1} * grant.slot * pages_per_slot_ + index, grant.page);
  }
}

void StepState::begin(const Step& step, StepPacket& packet) {
  apply_changes(step, packet);
  all_rows_ = output_rows_ = {};
  outputs_.clear();
  kept_ = false;
  std::vector<TokenId> tokens;
  std::vector<int> sources;
  for (const Segment& segment : step.segments) {
    Slot& slot = slots_.at(segment.slot);
    const int end = slot.cached + segment.rows;
    if (end > std::min(slot.length, slot.pages * kPageTokens)) {
      throw std::logic_error("a step runs past the tokens or pages of its slot");
    }
    all_rows_.add_run(segment.slot, segment.rows, slot.cached);
    if (segment.outputs > 0) output_rows_.add_run(segment.slot, segment.outputs, end - segment.outputs);
    for (; slot.cached < end; ++slot.cached) {
      if (slot.cached >= end - segment.outputs) {
        sources.push_back(static_cast<int>(tokens.size()));
        outputs_.push_back({segment.slot, slot.token(slot.cached + 1), slot.length - slot.prompt_length});
      }
      tokens.push_back(slot.token(slot.cached));
    }
    if (end >= std::ssize(slot.tokens)) slot.tokens = std::vector<TokenId>();  // frees them
  }
  if (all_rows_.real_rows > max_rows_) throw std::logic_error("a step has more rows than planned");

  add_tables(all_rows_, packet);
  tokens.resize(all_rows_.places.size());
  tokens_.by_row = packet.add(tokens);
  outputs_are_all_rows_ = output_rows_.real_rows == all_rows_.real_rows;
  if (outputs_are_all_rows_) return;
  add_tables(output_rows_, packet);
  moves_ = {packet.add(sources), 0, output_rows_.real_rows};
  while (moves_.first < moves_.end && sources[moves_.first] == moves_.first) ++moves_.first;
}

void StepState::begin_padding(int rows, StepPacket& packet) {
  begin({}, packet);
  for (int row = 0; row < rows; ++row) all_rows_.add_run(kNoSlot, 1, 0);
  add_tables(all_rows_, packet);
  tokens_.by_row = packet.add(std::vector<TokenId>(rows));
}

void StepState::add_tables(Layout& layout, StepPacket& packet) const {
  if (layout.real_rows > 0 && layout.runs.size() == layout.places.size()) {
    while (std::ssize(layout.runs) < padded_batch(layout.real_rows)) layout.add_run(kNoSlot, 1, 0);
  }
  layout.view = {.rows = static_cast<int>(layout.places.size()),
                 .run_count = static_cast<int>(layout.runs.size()),
                 .places = packet.add(layout.places),
                 .runs = packet.add(layout.runs),
                 .page_tables = page_tables_,
                 .pages_per_slot = pages_per_slot_,
                 .damaged = damaged_};
}

RowMoves StepState::keep_output_rows() {
  if (all_rows_are_outputs()) return {};
  kept_ = true;
  return moves_;
}

void StepState::note_sampled() {
  for (const OutputRow& output : outputs_) {
    if (output.next_token == kSampledToken) ++slots_[output.slot].length;
  }
}

StepShape StepState::shape() const {
  const Layout& layout = current();
  if (layout.view.run_count == layout.view.rows) return {.view = layout.view, .decoding = true};
  return {.view = layout.view, .host_runs = layout.runs};
}

}  // namespace dunlin::cuda
