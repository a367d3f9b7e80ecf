#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "backend/cuda/hardware/arithmetic.cuh"
#include "backend/cuda/step_packet.h"

namespace dunlin::cuda {
namespace {

constexpr int kThreads = 256;
// Only a step that starts millions of tokens, or long prompts with penalties, has more. It is sent in pieces.
constexpr size_t kMostPinnedChanges = size_t{1} << 17;

struct UnpackArguments {
  const uint4* tables;
  uint4* device_tables;
  int table_words;
  const StepPacket::Change* changes;
  int change_count;
};

DUNLIN_KERNEL(kThreads, 1) unpack_step(const UnpackArguments arguments) {
  const int index = block_index().x * kThreads + thread_index();
  const bool copies = index < arguments.table_words;
  const uint4 word = copies ? arguments.tables[index] : uint4{0, 0, 0, 0};
  const StepPacket::Change change = index < arguments.change_count ? arguments.changes[index] : StepPacket::Change{};
  wait_for_earlier_kernels();
  if (copies) arguments.device_tables[index] = word;
  if (change.place != nullptr) *change.place = change.value;
}

}  // namespace

StepPacket::StepPacket(Stream& stream, std::span<uint8_t> device_tables, size_t most_changes)
    : stream_(stream),
      device_tables_(device_tables),
      change_capacity_(std::clamp<size_t>(most_changes, 1, kMostPinnedChanges)),
      pinned_(allocate_pinned(change_capacity_ * sizeof(Change) + device_tables.size())),
      changes_(static_cast<Change*>(pinned_.get())),
      tables_(reinterpret_cast<uint8_t*>(changes_ + change_capacity_)) {
  static_assert(sizeof(Change) % kTableAlignment == 0 && sizeof(uint4) == kTableAlignment);
}

const void* StepPacket::add(const void* table, size_t bytes) {
  const size_t start = table_bytes_;
  table_bytes_ += round_up(bytes, kTableAlignment);
  if (table_bytes_ > device_tables_.size()) throw std::logic_error("a step's tables are larger than planned");
  if (bytes > 0) std::memcpy(tables_ + start, table, bytes);
  return device_tables_.data() + start;
}

void StepPacket::add(Change change) {
  if (change_count_ == change_capacity_) {
    send();
    stream_.wait();
    change_count_ = 0;
  }
  changes_[change_count_++] = change;
}

void StepPacket::send() {
  const UnpackArguments arguments{
      reinterpret_cast<const uint4*>(tables_), reinterpret_cast<uint4*>(device_tables_.data()),
      static_cast<int>(table_bytes_ / sizeof(uint4)), changes_, static_cast<int>(change_count_)};
  const int blocks = divide_up(std::max({arguments.table_words, arguments.change_count, 1}), kThreads);
  launch(stream_, unpack_step, {{blocks}, kThreads}, arguments);
  stream_.separate();
}

}  // namespace dunlin::cuda
