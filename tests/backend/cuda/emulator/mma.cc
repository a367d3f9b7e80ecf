#include "backend/cuda/emulator/block.h"
#include "backend/cuda/emulator/fragments.h"
#include "backend/cuda/emulator/machine.h"

namespace dunlin::cuda {
namespace emulator {
namespace {

struct MmaOperands {
  Sums* c;
  Fragment a;
  uint32_t b0, b1;
  Half type;
};

void multiply(void* const* operands) {
  Warp& warp = Block::current().warp();
  const bool swaps = makes(Mistake::kSwapFragmentWords, warp.site);
  LeftTile a;
  RightTile b;
  std::array<Sums*, kWarpSize> c;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    auto& given = *static_cast<MmaOperands*>(operands[lane]);
    if (swaps) std::swap(given.a[1], given.a[2]);
    put_a(a, lane, given.a);
    b[lane / 4][lane % 4] = given.b0;
    b[lane / 4][lane % 4 + 4] = given.b1;
    c[lane] = given.c;
  }
  multiply_tiles(static_cast<MmaOperands*>(operands[0])->type, a, &b, 1, true, c);
}

struct LoadOperands {
  const uint16_t* row;
  Fragment words;
};

template <bool kTransposed>
void load(void* const* operands) {
  std::array<Piece, kWarpSize> rows;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    std::memcpy(&rows[lane], static_cast<LoadOperands*>(operands[lane])->row, sizeof(Piece));
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int g = lane / 4;
    const int t = lane % 4 * 2;
    for (size_t matrix = 0; matrix < 4; ++matrix) {
      const Piece* m = &rows[8 * matrix];
      static_cast<LoadOperands*>(operands[lane])->words[matrix] =
          kTransposed ? m[t][g] | uint32_t{m[t + 1][g]} << 16 : m[g][t] | uint32_t{m[g][t + 1]} << 16;
    }
  }
}

}  // namespace

void mma(Half type, Sums& c, const Fragment& a, uint32_t b0, uint32_t b1, Site site) {
  MmaOperands operands{&c, a, b0, b1, type};
  Block::current().join_warp(multiply, &operands, site);
}

Fragment load_matrices(bool transposed, const void* row, Site site) {
  Block& block = Block::current();
  block.shared_offset(row, sizeof(Piece), sizeof(Piece), site);
  LoadOperands operands{static_cast<const uint16_t*>(row)};
  block.join_warp(transposed ? load<true> : load<false>, &operands, site);
  return operands.words;
}

}  // namespace emulator

uint32_t transpose_matrix(uint32_t pair, Site site) {
  const uint64_t* pairs = emulator::gather(pair, site);
  const int g = thread_index() % kWarpSize / 4;
  const int t = thread_index() % 4;
  const auto in_row = [&](int row) { return static_cast<uint32_t>(pairs[4 * row + g / 2] >> g % 2 * 16 & 0xFFFF); };
  return in_row(2 * t) | in_row(2 * t + 1) << 16;
}

}  // namespace dunlin::cuda
