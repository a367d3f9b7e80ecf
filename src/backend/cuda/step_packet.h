#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/cuda/runtime.h"

namespace dunlin::cuda {

// What the host tells the device about a step: the step's tables, and changes to lasting state. One kernel unpacks it
// straight from pinned memory, so no copy engine comes between two steps.
class StepPacket {
 public:
  static constexpr size_t kTableAlignment = 16;

  struct Change {
    uint32_t* place;
    uint32_t value;
  };

  // Every packet's tables go to the same `device_tables`.
  StepPacket(Stream& stream, std::span<uint8_t> device_tables, size_t most_changes);

  // The device must be done with what was sent last.
  void clear() { table_bytes_ = change_count_ = 0; }

  // Returns where the table will be, which depends only on the sizes of those before it.
  template <class T>
  const T* add(const std::vector<T>& table) {
    return static_cast<const T*>(add(table.data(), table.size() * sizeof(T)));
  }

  // Of one word, at most once in a step.
  template <class T>
  void change(T* place, T value) {
    add({reinterpret_cast<uint32_t*>(place), std::bit_cast<uint32_t>(value)});
  }

  // Later kernels may read all of it without waiting.
  void send();

 private:
  const void* add(const void* table, size_t bytes);
  void add(Change change);

  Stream& stream_;
  std::span<uint8_t> device_tables_;
  size_t change_capacity_;
  std::shared_ptr<void> pinned_;
  Change* changes_;
  uint8_t* tables_;
  size_t table_bytes_ = 0;
  size_t change_count_ = 0;
};

}  // namespace dunlin::cuda
