#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "backend/cuda/runtime.h"
#include "backend/cuda/sampling/kernels.h"
#include "backend/cuda/step_packet.h"
#include "backend/step.h"

namespace dunlin::cuda {

// The steps that have begun and not finished, and the pinned memory through which they come and go.
class StepQueue {
 public:
  // With this many unfinished, begin() waits for the oldest.
  static constexpr int kDepth = 2;

  StepQueue(Stream& stream, std::span<uint8_t> device_tables, size_t most_changes, std::span<uint8_t> device_masks,
            int max_outputs);

  // Returns the new step's packet, empty.
  StepPacket& begin();
  // An empty packet that belongs to no step. Waits for the device.
  StepPacket& spare_packet();
  // The newest step's second packet, empty until its masks are known.
  StepPacket& mask_packet() { return lanes_[(begun_ - 1) % kDepth].mask_packet; }
  // Where the newest step's results go.
  SampledRow* results() const { return static_cast<SampledRow*>(lanes_[(begun_ - 1) % kDepth].results.get()); }
  // All of the newest step is queued. A step that never ends has no results.
  void end(int outputs);
  StepResult finish();

 private:
  struct Lane {
    StepPacket packet;
    StepPacket mask_packet;
    std::shared_ptr<void> results;
    Event event;
    bool ended = false;
    int outputs = 0;
  };

  void collect_oldest();

  Stream& stream_;
  std::vector<Lane> lanes_;
  uint64_t begun_ = 0;
  uint64_t collected_ = 0;
  std::deque<StepResult> ready_;
};

}  // namespace dunlin::cuda
