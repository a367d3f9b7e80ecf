#include "backend/host/slots.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backend/sampling_rules.h"
#include "base/layer_math.h"

namespace dunlin::host {

void Slot::append(TokenId token) {
  tokens.push_back(token);
  if (Penalties(sampling).any()) reply_counts[token] += reply_length() > 0 ? 1 : 0;
}

void Slots::begin_step(const Step& step) {
  for (const SlotStart& start : step.starts) {
    Slot& slot = slots_.at(start.slot);
    slot = {.prompt_length = start.prompt_length, .cached = start.cached, .sampling = start.sampling};
    for (const TokenId token : start.tokens) slot.append(token);
  }
  for (const PageGrant& grant : step.grants) slots_.at(grant.slot).pages.push_back(grant.page);

  segments_ = step.segments;
  rows_.clear();
  runs_.clear();
  for (const Segment& segment : segments_) {
    Slot& slot = slots_.at(segment.slot);
    add_run(slot, slot.cached, segment.rows);
    slot.cached += segment.rows;
    if (std::cmp_greater(slot.cached, std::min(slot.tokens.size(), slot.pages.size() * kPageTokens))) {
      throw std::logic_error("a step runs past the tokens or pages of its slot");
    }
  }
}

std::vector<int> Slots::keep_output_rows() {
  std::vector<int> kept;
  rows_.clear();
  runs_.clear();
  int end = 0;
  for (const Segment& segment : segments_) {
    end += segment.rows;
    for (int row = end - segment.outputs; row < end; ++row) kept.push_back(row);
    Slot& slot = slots_[segment.slot];
    if (segment.outputs > 0) add_run(slot, slot.cached - segment.outputs, segment.outputs);
  }
  return kept;
}

std::vector<Run> Slots::tiles(int max_rows) const {
  std::vector<Run> tiles;
  for (const Run& run : runs_) {
    for (int row = 0; row < run.rows; row += max_rows) {
      tiles.push_back({run.slot, run.first_row + row, std::min(max_rows, run.rows - row), run.first_position + row});
    }
  }
  return tiles;
}

void Slots::add_run(Slot& slot, int first_position, int rows) {
  runs_.push_back({&slot, static_cast<int>(rows_.size()), rows, first_position});
  for (int row = 0; row < rows; ++row) rows_.push_back({&slot, first_position + row});
}

}  // namespace dunlin::host
