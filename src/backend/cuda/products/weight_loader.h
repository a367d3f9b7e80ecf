#pragma once

#include <memory>
#include <span>

#include "backend/cuda/arena.h"
#include "backend/cuda/products/packed_matrix.h"

namespace dunlin::cuda {

// Streams weights through pinned buffers, and repacks them on the device. Any number of threads may load at once.
class WeightLoader {
 public:
  // Takes its staging buffers from the arena at once: enough for `threads` loads at a time.
  WeightLoader(int device, int threads, Arena& arena);
  ~WeightLoader();

  // These return once the source has been read. The result is ready after finish().
  PackedMatrix pack(std::span<const MatrixView> parts);
  void upload(void* to, const void* from, size_t bytes);
  // As three BF16 matrices whose sum is exact, stacked: one part of `router_rows(experts)` rows.
  PackedMatrix pack_router(std::span<const float> gate, int experts);

  void finish();

  // What the constructor takes from the arena.
  static size_t device_bytes(int threads);

  static constexpr int router_rows(int experts) { return kRouterTerms * round_up(experts, kPanelRows); }

 private:
  struct Lanes;
  Arena& arena_;
  std::unique_ptr<Lanes> lanes_;
};

}  // namespace dunlin::cuda
