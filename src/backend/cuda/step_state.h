#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/step_packet.h"
#include "backend/cuda/views.h"

namespace dunlin::cuda {

// Stands for the token that the device samples for a slot, which the host may not have seen yet.
constexpr TokenId kSampledToken = -1;

// A row that gets logits.
struct OutputRow {
  int slot = 0;
  TokenId next_token = kSampledToken;
  int reply_length = 0;
};

// The device's pointers.
struct StepTokens {
  const TokenId* by_row = nullptr;
  TokenId* last_sampled = nullptr;  // by slot
};

// Rows from `first` to `end` take the values of later rows.
struct RowMoves {
  const int* sources = nullptr;  // on the device, by row; rising
  int first = 0;
  int end = 0;
};

// The sequences, and the rows of the current step. Prompts stay on the host, which sends each step the tokens that it
// needs; the device keeps each slot's page table and last sampled token.
class StepState {
 public:
  // Only allocates, so the arena may be a counting one.
  StepState(const BackendPlan& plan, Arena& arena);

  size_t most_table_bytes() const;
  size_t most_changes() const { return slots_.size() * (pages_per_slot_ + 1); }
  int largest_batch() const { return largest_batch_; }
  // The rows of a decode step of this many sequences.
  int padded_batch(int sequences) const;

  void begin(const Step& step, StepPacket& packet);
  // A decode step that is all padding, with the tables where those of a real one of its size are.
  void begin_padding(int rows, StepPacket& packet);
  RowMoves keep_output_rows();
  // Each output without a next token now has one.
  void note_sampled();

  StepShape shape() const;
  int real_rows() const { return current().real_rows; }
  bool all_rows_are_outputs() const { return kept_ || outputs_are_all_rows_; }
  StepTokens tokens() const { return tokens_; }
  std::span<const OutputRow> outputs() const { return outputs_; }

 private:
  struct Slot {
    std::vector<TokenId> tokens;  // those that it started with
    int prompt_length = 0;
    int length = 0;  // with the sampled tokens
    int cached = 0;
    int pages = 0;

    TokenId token(size_t position) const { return position < tokens.size() ? tokens[position] : kSampledToken; }
  };

  struct Layout {
    void add_run(int slot, int rows, int first_position);

    std::vector<RowRun> runs;
    std::vector<RowPlace> places;
    int real_rows = 0;
    StepView view;
  };

  void apply_changes(const Step& step, StepPacket& packet);
  void add_tables(Layout& layout, StepPacket& packet) const;
  const Layout& current() const { return kept_ ? output_rows_ : all_rows_; }

  int max_rows_;
  int largest_batch_;
  int pages_per_slot_;
  int* page_tables_;
  int* damaged_;
  StepTokens tokens_;
  std::vector<Slot> slots_;

  Layout all_rows_, output_rows_;
  RowMoves moves_;
  std::vector<OutputRow> outputs_;
  bool outputs_are_all_rows_ = true;
  bool kept_ = false;
};

}  // namespace dunlin::cuda
