#include "backend/cuda/step_queue.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace dunlin::cuda {
namespace {

RowOutput output_of(const SampledRow& row) {
  if (!row.finite) return {.finite = false};
  if (row.listed == kNoLogprobs) return {{.token = row.token}};
  return {{row.token, row.logprob, row.rank, {row.top.begin(), row.top.begin() + row.listed}}};
}

}  // namespace

StepQueue::StepQueue(Stream& stream, std::span<uint8_t> device_tables, size_t most_changes,
                     std::span<uint8_t> device_masks, int max_outputs)
    : stream_(stream) {
  for (int lane = 0; lane < kDepth; ++lane) {
    lanes_.push_back({{stream, device_tables, most_changes},
                      {stream, device_masks, 0},
                      allocate_pinned(std::max(max_outputs, 1) * sizeof(SampledRow))});
  }
}

StepPacket& StepQueue::begin() {
  if (begun_ - collected_ == kDepth) collect_oldest();
  Lane& lane = lanes_[begun_++ % kDepth];
  lane.ended = false;
  lane.outputs = 0;
  lane.packet.clear();
  lane.mask_packet.clear();
  return lane.packet;
}

StepPacket& StepQueue::spare_packet() {
  stream_.wait();
  lanes_.front().packet.clear();
  return lanes_.front().packet;
}

void StepQueue::end(int outputs) {
  Lane& lane = lanes_[(begun_ - 1) % kDepth];
  stream_.mark(lane.event);
  lane.ended = true;
  lane.outputs = outputs;
}

StepResult StepQueue::finish() {
  if (ready_.empty()) collect_oldest();
  StepResult result = std::move(ready_.front());
  ready_.pop_front();
  return result;
}

void StepQueue::collect_oldest() {
  if (collected_ == begun_) throw std::logic_error("there is no step to finish");
  const Lane& lane = lanes_[collected_++ % kDepth];
  lane.ended ? lane.event.wait() : stream_.wait();
  const std::span rows(static_cast<const SampledRow*>(lane.results.get()), lane.outputs);
  std::ranges::transform(rows, ready_.emplace_back(rows.size()).begin(), output_of);
}

}  // namespace dunlin::cuda
