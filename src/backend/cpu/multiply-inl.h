// The one matrix kernel: operand rows times a block of weights, keys or values.
//
// The first few rows decode the block in registers, which is all that decoding a token needs. If more rows follow,
// that pass also saves what it decodes, and they replay it. Highway includes this file once for each target.
#if defined(DUNLIN_CPU_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DUNLIN_CPU_MULTIPLY_INL_H
#undef DUNLIN_CPU_MULTIPLY_INL_H
#else
#define DUNLIN_CPU_MULTIPLY_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>

#include "backend/cpu/decoders-inl.h"
#include "backend/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace dunlin::cpu::HWY_NAMESPACE {

constexpr int kDecodingRows = 4;  // decoding needs registers too
constexpr int kReplayRows = 6;
constexpr size_t kCacheLine = 64;
constexpr size_t kRowBytes = kTile.operand_row_bytes();

// One pass over a block, for a few rows.
struct Pass {
  const uint8_t* operands;
  float* out;
  size_t stride;
  bool accumulate;
  // The passes share the fetching of the next block, so that memory stays busy throughout.
  const uint8_t* fetch;
  size_t fetch_bytes;
};

HWY_INLINE void fetch_to_second_level(const uint8_t* address) { __builtin_prefetch(address, 0, 2); }

template <int Rows>
struct Sums {
  HWY_INLINE explicit Sums(const Pass& pass) {
    HWY_UNROLL(24)
    for (size_t i = 0; i < size_t{Rows} * kPanels; ++i) {
      at[i / kPanels][i % kPanels] = pass.accumulate ? hn::LoadU(kF32, place(pass, i)) : hn::Zero(kF32);
    }
  }

  HWY_INLINE void store(Pass pass) const {
    HWY_UNROLL(24)
    for (size_t i = 0; i < size_t{Rows} * kPanels; ++i) hn::StoreU(at[i / kPanels][i % kPanels], kF32, place(pass, i));
  }

  HWY_INLINE void add(int row, int panel, const uint8_t* operands, Weights weights) {
    float step = 0;
    std::memcpy(&step, operands + row * kRowBytes, sizeof step);
    at[row][panel] = multiply_add(hn::Set(kF32, step), weights, at[row][panel]);
  }

  static HWY_INLINE float* place(const Pass& pass, size_t i) {
    return pass.out + i / kPanels * pass.stride + i % kPanels * kLanes;
  }

  F32 at[Rows][kPanels];
};

template <Encoding E, int Rows, bool Save>
HWY_NOINLINE void decode_pass(const Block& block, const Pass& pass, Weights* HWY_RESTRICT saved) {
  constexpr int kGroupDepth = std::max(scale_depth(E), chunk_depth(E));
  constexpr int kChunksPerGroup = kGroupDepth / chunk_depth(E);
  constexpr int kDecodesPerChunk = Decoder<E>::kParts * kPanels;
  constexpr size_t kSteps = chunk_depth(E) / kStepDepth;
  constexpr size_t kChunkBytes = kPanels * kVectorBytes;
  constexpr size_t kFetchesPerChunk = divide_up(kChunkBytes, kCacheLine);
  const size_t fetch_step = pass.fetch_bytes / (block.depth / chunk_depth(E) * kFetchesPerChunk);
  const uint8_t* fetch = pass.fetch;
  const uint8_t* codes = block.codes;
  const uint8_t* scales = block.scales;
  const uint8_t* operands = pass.operands;

  Sums<Rows> sums(pass);
  for (int groups = block.depth / kGroupDepth; groups > 0; --groups) {
    decltype(Decoder<E>::scale(scales)) scale[kPanels];
    HWY_UNROLL(4)
    for (size_t panel = 0; panel < kPanels; ++panel) {
      scale[panel] = Decoder<E>::scale(scales);
      if constexpr (scale_depth(E) != 0) scales += kLanes;
    }
    if constexpr (scale_depth(E) != 0) __builtin_prefetch(scales + 32 * kCacheLine);
    HWY_UNROLL(1)
    for (int chunk = 0; chunk < kChunksPerGroup; ++chunk) {
      HWY_UNROLL(4)
      for (size_t i = 0; i < kFetchesPerChunk; ++i, fetch += fetch_step) fetch_to_second_level(fetch);
      // Panels are innermost, so that neighbouring products are independent and few operands are live.
      HWY_UNROLL(32)
      for (int i = 0; i < kDecodesPerChunk; ++i) {
        const int panel = i % kPanels;
        const auto use = [&](size_t step, Weights weights) HWY_ATTR {
          if constexpr (Save) saved[step * kPanels + panel] = weights;
          HWY_UNROLL(6)
          for (int row = 0; row < Rows; ++row) sums.add(row, panel, operands + step * sizeof(float), weights);
        };
        Decoder<E>::decode(i / kPanels, codes + panel * kVectorBytes, scale[panel], use);
      }
      codes += kChunkBytes;
      operands += kSteps * sizeof(float);
      if constexpr (Save) saved += kSteps * kPanels;
    }
  }
  sums.store(pass);
}

template <int Rows>
HWY_NOINLINE void replay_pass(const Weights* HWY_RESTRICT weights, size_t steps, const Pass& pass) {
  const size_t fetch_step = pass.fetch_bytes / steps;
  const uint8_t* fetch = pass.fetch;
  const uint8_t* next_operands = pass.operands + Rows * kRowBytes;

  Sums<Rows> sums(pass);
  for (const uint8_t *operands = pass.operands, *end = operands + steps * sizeof(float); operands != end;) {
    fetch_to_second_level(fetch);
    __builtin_prefetch(next_operands);
    HWY_UNROLL(6)
    for (int row = 0; row < Rows; ++row) {
      HWY_UNROLL(4)
      for (int panel = 0; panel < kPanels; ++panel) sums.add(row, panel, operands, weights[panel]);
    }
    fetch += fetch_step;
    next_operands += kReplayRows * sizeof(float);
    operands += sizeof(float);
    weights += kPanels;
  }
  sums.store(pass);
}

// Rows are dealt evenly, as a pass of one or two cannot keep the multipliers busy.
HWY_INLINE void replay(const Weights* weights, size_t steps, Pass pass, int rows, size_t bytes_to_fetch) {
  static constexpr std::array kPasses{replay_pass<1>, replay_pass<2>, replay_pass<3>,
                                      replay_pass<4>, replay_pass<5>, replay_pass<6>};
  int passes = divide_up(rows, kReplayRows);
  pass.fetch_bytes = divide_up<size_t>(bytes_to_fetch, passes * steps) * steps;
  for (; passes > 0; --passes) {
    const int count = divide_up(rows, passes);
    kPasses[count - 1](weights, steps, pass);
    rows -= count;
    pass.operands += count * kRowBytes;
    pass.out += count * pass.stride;
    pass.fetch += pass.fetch_bytes;
  }
}

template <Encoding E>
void multiply_encoded(const Block& block, Pass pass, int rows) {
  static constexpr std::array kPasses{decode_pass<E, 1, false>, decode_pass<E, 2, false>, decode_pass<E, 3, false>,
                                      decode_pass<E, 4, false>, decode_pass<E, 5, false>};
  const size_t bytes = kTile.code_bytes(E, block.depth);
  pass.fetch_bytes = bytes;
  // A replay of one row would cost more than the registers that it frees.
  if (rows <= kDecodingRows + 1) return kPasses[rows - 1](block, pass, nullptr);

  const size_t steps = block.depth / kStepDepth;
  const auto replay_capacity = [&](int count) { return divide_up(count, kReplayRows) * steps * kCacheLine; };
  if (E == Encoding::kBf16 && kTile.paired && replay_capacity(rows) >= bytes) {
    return replay(reinterpret_cast<const Weights*>(block.codes), steps, pass, rows, bytes);
  }
  const int later_rows = rows - kDecodingRows;
  const size_t later_bytes = std::min(replay_capacity(later_rows), bytes * later_rows / rows);
  Weights saved[kBlockDepth / kStepDepth * kPanels];
  constexpr bool kSave = E != Encoding::kBf16 || !kTile.paired;
  pass.fetch_bytes = bytes - later_bytes;
  decode_pass<E, kDecodingRows, kSave>(block, pass, saved);
  pass.operands += kDecodingRows * kRowBytes;
  pass.out += kDecodingRows * pass.stride;
  pass.fetch += pass.fetch_bytes;
  replay(kSave ? saved : reinterpret_cast<const Weights*>(block.codes), steps, pass, later_rows, later_bytes);
}

inline void multiply(const Block& block, const uint8_t* operands, int rows, float* out, size_t stride,
                     bool accumulate) {
  static constexpr std::array kByEncoding{multiply_encoded<Encoding::kBf16>, multiply_encoded<Encoding::kE4m3>,
                                          multiply_encoded<Encoding::kMxfp8>, multiply_encoded<Encoding::kNvfp4>};
  kByEncoding[static_cast<size_t>(block.encoding)](block, {operands, out, stride, accumulate, block.upcoming}, rows);
}

}  // namespace dunlin::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
