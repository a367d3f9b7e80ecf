#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"

namespace dunlin::host {

struct Slot {
  std::vector<TokenId> tokens;
  int prompt_length = 0;
  int cached = 0;  // positions computed, those of the current step included
  std::vector<int> pages;
  SamplingParams sampling;
  // With penalties: each token of the sequence, and how often the reply has it.
  std::unordered_map<TokenId, int> reply_counts;
  bool damaged = false;  // one of its attention heads was not finite

  int reply_length() const { return static_cast<int>(tokens.size()) - prompt_length; }
  void append(TokenId token);
};

struct Row {
  Slot* slot;
  int position;
};

// Neighbouring rows of a step that are neighbouring positions of one sequence.
struct Run {
  Slot* slot;
  int first_row;
  int rows;
  int first_position;
};

// The sequences that a host back end holds, and the rows of its current step.
class Slots {
 public:
  explicit Slots(int count) : slots_(count) {}

  void begin_step(const Step& step);
  // Returns the former index of each row that stays.
  std::vector<int> keep_output_rows();

  std::span<const Row> rows() const { return rows_; }
  std::span<const Run> runs() const { return runs_; }
  // The runs, cut into pieces of at most `max_rows`.
  std::vector<Run> tiles(int max_rows) const;

 private:
  void add_run(Slot& slot, int first_position, int rows);

  std::vector<Slot> slots_;
  std::vector<Segment> segments_;
  std::vector<Row> rows_;
  std::vector<Run> runs_;
};

}  // namespace dunlin::host
