#pragma once

#include <array>
#include <cstdint>
#include <string>

// Each probe runs single calls of the hardware headers. The same tests check the twin and, on a GPU, the real thing.
namespace dunlin::cuda::probes {

// Empty if the probes can run.
std::string why_not_runnable();
bool can_run_wgmma();

using Halves = std::array<uint16_t, 8>;

struct WarpLane {
  Halves a;
  std::array<uint16_t, 4> b;
  std::array<float, 4> bf16_sums, f16_sums;  // each has A times B added
  Halves row;                                // is put in shared memory, and named by this lane
  Halves loaded, loaded_transposed;
  std::array<uint16_t, 2> moved;  // is transposed
};

void run_warp(std::array<WarpLane, 32>& lanes);

struct WgmmaForm {
  int width;
  bool f16, transposed_b, shared_a;
};

inline constexpr std::array<WgmmaForm, 6> kWgmmaForms{{{16, false, false, false},
                                                       {32, true, false, false},
                                                       {64, true, true, true},
                                                       {96, false, false, true},
                                                       {128, false, true, false},
                                                       {160, false, false, false}}};
constexpr int kWgmmaSteps = 4;

struct Tile {
  int offset, stride_bytes, leading_bytes;
  uint64_t descriptor;  // is set, as if shared memory began at address 0
};

struct Warpgroup {
  std::array<uint16_t, size_t{64 + 160} * 16 * kWgmmaSteps> shared;
  std::array<Tile, kWgmmaSteps> a_tiles, b_tiles;
  std::array<std::array<Halves, kWgmmaSteps>, 128> a;
  std::array<std::array<float, 80>, 128> sums;  // are replaced by the sum of the steps' products
};

void run_warpgroup(size_t form, Warpgroup& warpgroup);

struct Arithmetic {
  float x, y;
  uint32_t u, v;

  uint32_t bf16_pair, f16_pair, e4m3_pair;  // of x and y
  float exp2, inverse;                      // of x
  uint32_t bf16_products, f16_products;     // of u and v
  uint32_t picked;                          // from u and v, by the bits of x
  float widened_f16;                        // the rest are of u
  uint32_t widened_e4m3, both_high;
};

using ArithmeticCases = std::array<Arithmetic, 1 << 16>;

void run_arithmetic(ArithmeticCases& cases);

}  // namespace dunlin::cuda::probes
