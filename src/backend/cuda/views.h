#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// What kernels see of activations and of the step. These own nothing, and their pointers are the device's.
namespace dunlin::cuda {

// Rows start on 256 bytes, and a stride is a multiple of this many values.
constexpr int kStrideMultiple = 128;

template <class T>
struct Rows {
  T* data = nullptr;
  int cols = 0;
  int stride = 0;

  constexpr T* row(size_t index) const { return data + index * stride; }
};

using FloatRows = Rows<float>;
using IndexRows = Rows<int>;         // dense: the stride is `cols`
using OperandRows = Rows<uint16_t>;  // BF16; zero from `cols` to the stride

// A product leaves its result as planes to be added, in order, by the kernel that reads it next. One plane may be the
// output tensor itself; more are scratch, valid until the next product.
struct Summands {
  FloatRows first;
  size_t plane_stride = 0;
  int planes = 1;
};

constexpr int kNoSlot = -1;

struct RowPlace {
  int slot = kNoSlot;
  int position = 0;
};

// Neighbouring rows that are neighbouring positions of one sequence.
struct RowRun {
  int slot = kNoSlot;
  int first_row = 0;
  int rows = 0;
  int first_position = 0;
};

// The tables are complete before a pass's first kernel starts, so they may be read without waiting for earlier ones.
struct StepView {
  // Includes the padding of a decode step: last rows, each a run of its own with kNoSlot. Padding writes to no page
  // and goes to no expert, and its activations may hold anything.
  int rows = 0;
  int run_count = 0;
  const RowPlace* places = nullptr;
  const RowRun* runs = nullptr;
  const int* page_tables = nullptr;  // [slot, pages_per_slot]
  int pages_per_slot = 0;
  int* damaged = nullptr;  // by slot: set to 1 when one of its heads is not finite

  constexpr const int* pages(size_t slot) const { return page_tables + slot * pages_per_slot; }
};

struct StepShape {
  StepView view;
  // Every run has one row. Such a step may be a graph, so its launches must depend on `view.rows` alone.
  bool decoding = false;
  std::span<const RowRun> host_runs;  // empty when decoding
};

// Kernels that only some chips have. Where one fails the start-up check, the portable kernel runs instead.
struct FastPaths {
  bool wgmma = false;         // Hopper
  bool block_scaled = false;  // Blackwell
  // For checks: prefill takes that path at any size, not only where it pays.
  bool block_scaled_on_trial = false;
};

}  // namespace dunlin::cuda
