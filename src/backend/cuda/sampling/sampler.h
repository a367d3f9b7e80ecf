#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/sampling/kernels.h"
#include "backend/cuda/step_packet.h"
#include "backend/cuda/step_state.h"

namespace dunlin::cuda {

// Turns logits into tokens on the device, as host::Sampler does.
class Sampler {
 public:
  // Only allocates, so the arena may be a counting one.
  Sampler(const Chip& chip, const BackendPlan& plan, Arena& arena);

  size_t most_table_bytes() const { return round_up(max_outputs_ * sizeof(RowRequest), StepPacket::kTableAlignment); }
  size_t most_mask_bytes() const;
  size_t most_changes() const { return params_.size() * vocabulary_; }

  void begin(Stream& stream, std::span<const SlotStart> starts, std::span<const OutputRow> outputs, StepPacket& packet);
  // Between begin and sample, for a step that has any.
  void send_masks(std::span<const RowMask> masks, StepPacket& packet);
  // Launches only the passes that some row needs. `damaged` and `last_sampled` are by slot.
  void sample(Stream& stream, FloatRows logits, const int* damaged, TokenId* last_sampled, SampledRow* results);

 private:
  void mark_tokens(Stream& stream, const SlotStart& start, StepPacket& packet) const;
  RowRequest request_for(const OutputRow& output) const;

  int multiprocessors_;
  int vocabulary_;
  int max_outputs_;
  std::vector<SamplingParams> params_;  // by slot
  std::vector<RowRequest> requests_;
  SamplingPass pass_;
};

}  // namespace dunlin::cuda
