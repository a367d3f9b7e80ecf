#include "backend/cuda/products/activate.cuh"
#include "backend/cuda/products/block_scaled_jobs.h"
#include "backend/cuda/products/routing.h"
#include "backend/cuda/products/weight_tile.cuh"
#include "backend/cuda/warp.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kGroupingThreads = 1024;
constexpr int kMostThreads = 256;

struct GroupingCounts {
  std::array<int, kMaxExperts> visits;
  std::array<TokenSpan, kMaxExperts> spans;
};

// One block. The order inside a group varies from run to run, but no token's sums depend on it.
DUNLIN_KERNEL(kGroupingThreads, 1) grouping_kernel(const GroupingJob job) {
  let_next_kernel_start();
  GroupingCounts& counts = *shared_memory<GroupingCounts>();
  const int visits = job.rows * job.chosen.cols;
  const int own = thread_index();
  if (own < job.experts) counts.visits[own] = 0;
  sync_block();
  wait_for_earlier_kernels();
  for (int visit = own; visit < visits; visit += kGroupingThreads)
    atomic_add(&counts.visits[job.chosen.data[visit]], 1);
  sync_block();
  if (own < job.experts) {
    TokenSpan span{.count = counts.visits[own]};
    for (int lower = 0; lower < own; ++lower) {
      span.first += counts.visits[lower];
      span.first_scale_row += round_up(counts.visits[lower], int{kScaleTileRows});
    }
    job.spans[own] = counts.spans[own] = span;
  }
  sync_block();
  for (int visit = own; visit < visits; visit += kGroupingThreads) {
    const int expert = job.chosen.data[visit];
    const TokenSpan span = counts.spans[expert];
    const int place = atomic_add(&counts.visits[expert], -1) - 1;
    job.sorted[span.first + place] = {visit / job.chosen.cols, expert, span.first_scale_row + place};
    job.places[visit] = span.first + place;
  }
}

// What rewrite_weights() leaves out.
DUNLIN_DEVICE float global_scale(const PackedPart& part, int cols) {
  if (part.format != WeightFormat::kNvfp4) return 1;
  return *reinterpret_cast<const float*>(part.panels + factor_offset(part.format, cols)) / Nvfp4Word::kRowFactor;
}

constexpr int kThreadCols = 8;
using Values = std::array<float, kThreadCols>;

// A token's values, and zeros past them.
struct InputSource {
  DUNLIN_DEVICE InputSource(const QuantiseJob& job, int /*index*/, const Token& token)
      : row(job.in.row(token.row)), cols(job.in.cols), input_scale(job.tokens.mlp(token).input_scale) {}

  DUNLIN_DEVICE Values at(int col) const {
    const auto pairs = col < cols ? std::bit_cast<Fragment>(*reinterpret_cast<const uint4*>(row + col)) : Fragment{};
    Values values;
    DUNLIN_UNROLL
    for (int i = 0; i < kThreadCols; ++i) values[i] = bf16_to_float(pairs[i / 2] >> i % 2 * 16);
    return values;
  }

  const uint16_t* row;
  int cols;
  float input_scale;
};

struct HiddenSource {
  DUNLIN_DEVICE HiddenSource(const QuantiseJob& job, int index, const Token& token)
      : gates(job.sums.row(index)), ups(gates + job.sums.cols / 2), activation(job.activation) {
    const PackedMlp mlp = job.tokens.mlp(token);
    cols = mlp.gate.rows;
    input_scale = mlp.hidden_scale;
    gate_factor = job.sum_factors[index] * global_scale(mlp.gate, job.in.cols);
    up_factor = job.sum_factors[index] * global_scale(mlp.up, job.in.cols);
  }

  DUNLIN_DEVICE Values at(int col) const {
    Values values{};
    if (col >= cols) return values;
    DUNLIN_UNROLL
    for (int i = 0; i < kThreadCols; i += 4) {
      const float4 gate = *reinterpret_cast<const float4*>(gates + col + i);
      const float4 up = *reinterpret_cast<const float4*>(ups + col + i);
      values[i] = activate(activation, gate.x * gate_factor, up.x * up_factor);
      values[i + 1] = activate(activation, gate.y * gate_factor, up.y * up_factor);
      values[i + 2] = activate(activation, gate.z * gate_factor, up.z * up_factor);
      values[i + 3] = activate(activation, gate.w * gate_factor, up.w * up_factor);
    }
    return values;
  }

  const float *gates, *ups;
  GatedActivation activation;
  int cols = 0;
  float input_scale = 1, gate_factor = 1, up_factor = 1;
};

constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kFractionBits = 0x007FFFFF;
constexpr float kE2m1Max = 6;

// As bits, among which a NaN is the largest.
DUNLIN_DEVICE uint32_t largest_magnitude(const Values& values) {
  uint32_t largest = 0;
  DUNLIN_UNROLL
  for (const float value : values) largest = std::max(largest, bits_of(value) & 0x7FFFFFFF);
  return largest;
}

// Rounds to nearest, ties to even, and saturates.
DUNLIN_DEVICE uint32_t float_to_e2m1(float value) {
  const float magnitude = fminf(fabsf(value), kE2m1Max);
  const uint32_t bits = bits_of(magnitude);
  // Adding 2^22 leaves the count of halves in the lowest bits.
  const uint32_t code =
      magnitude < 1 ? bits_of(magnitude + 0x1p22F) & 3 : ((bits + 0x1FFFFF + (bits >> 22 & 1)) >> 22) - (126 << 1);
  return code | (bits_of(value) >> 28 & 8);
}

// The checkpoint's input scale, times the power of two that just lets the token's largest value fit. A power of two
// changes no rounding, so the result is the checkpoint's own wherever its scale neither saturates nor underflows; and
// a placeholder, or a token far outside the calibration, does no harm.
template <class Source>
DUNLIN_DEVICE float outer_scale(const Source& source) {
  uint32_t largest = 0;
  for (int col = kThreadCols * thread_index(); col < source.cols; col += kThreadCols * block_threads()) {
    largest = std::max(largest, largest_magnitude(source.at(col)));
  }
  largest = warp_max(largest);
  if (lane_index() == 0) shared_memory<uint32_t>()[thread_index() / kWarpSize] = largest;
  sync_block();
  for (int warp = 0; warp < block_threads() / kWarpSize; ++warp) {
    largest = std::max(largest, shared_memory<uint32_t>()[warp]);
  }
  if (largest >= kInfinityBits) return NAN;
  const uint32_t least = bits_of(fmaxf(float_of(largest) / (kE2m1Max * kE4m3Max), 0x1p-100F));
  const uint32_t fraction = bits_of(source.input_scale) & kFractionBits;
  return float_of(((least - fraction + kFractionBits) & ~kFractionBits) + fraction);
}

// These two return the block's scale.
DUNLIN_DEVICE uint8_t store_nvfp4(const Values& values, uint32_t largest, float outer, uint8_t* place) {
  const uint8_t scale = e4m3_pair(float_of(largest) / (kE2m1Max * outer), 0);
  const float inverse = scale == 0 ? 0 : 1 / (e4m3_to_float(scale) * outer);
  uint32_t codes = 0;
  DUNLIN_UNROLL
  for (int i = 0; i < kThreadCols; ++i) codes |= float_to_e2m1(values[i] * inverse) << 4 * i;
  *reinterpret_cast<uint32_t*>(place) = codes;
  return scale;
}

// The least power of two under which the largest value is at most 448, which is 1.75 * 2^8.
DUNLIN_DEVICE uint8_t store_mxfp8(const Values& values, uint32_t largest, uint8_t* place) {
  const uint32_t scale = std::max((largest + 0x1FFFFF) >> 23, 8U) - 8;
  const float inverse = float_of((254 - scale) << 23);
  const auto four = [&](int i) {
    return e4m3_pair(values[i] * inverse, values[i + 1] * inverse) |
           uint32_t{e4m3_pair(values[i + 2] * inverse, values[i + 3] * inverse)} << 16;
  };
  *reinterpret_cast<uint2*>(place) = {four(0), four(4)};
  return largest >= kInfinityBits ? 0xFF : scale;
}

// A block takes one token.
template <class Source>
DUNLIN_KERNEL(kMostThreads, 3)
quantise_kernel(const QuantiseJob job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int index = block_index().x;
  const Token token = job.tokens.at(index);
  const Source source(job, index, token);
  const ScaledRows out = job.out;
  const bool nvfp4 = out.format == WeightFormat::kNvfp4;
  const float outer = nvfp4 ? outer_scale(source) : 1;
  if (thread_index() == 0) job.factors[index] = outer;

  for (int first = 0; first < out.depth; first += kThreadCols * block_threads()) {
    const int col = first + kThreadCols * thread_index();
    const Values values = source.at(col);
    uint32_t largest = largest_magnitude(values);
    largest = std::max(largest, shuffle_xor(largest, 1));
    if (!nvfp4) largest = std::max(largest, shuffle_xor(largest, 2));
    if (col >= out.depth) continue;
    uint8_t* place = out.codes + out.code_index(index, col);
    const uint8_t scale = nvfp4 ? store_nvfp4(values, largest, outer, place) : store_mxfp8(values, largest, place);
    if (col % block_cols(out.format) == 0) out.scales[out.scale_index(token.scale_row, col)] = scale;
  }
}

struct Term {
  const float* sums;
  float factor;
};

// A block takes one row.
DUNLIN_KERNEL(kMostThreads, 3) combine_kernel(const CombineJob job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = block_index().x;
  const bool routed = job.tokens.sorted != nullptr;
  const int ranks = routed ? job.weights.cols : 1;
  Term* terms = shared_memory<Term>();
  if (const int rank = thread_index(); rank < ranks) {
    const int index = routed ? job.places[row * ranks + rank] : row;
    const float factor = job.factors[index] * global_scale(job.tokens.mlp(job.tokens.at(index)).down, job.depth);
    terms[rank] = {job.sums.row(index), routed ? factor * job.weights.row(row)[rank] : factor};
  }
  sync_block();
  for (int col = 4 * thread_index(); col < job.out.cols; col += 4 * block_threads()) {
    float4& place = *reinterpret_cast<float4*>(job.out.row(row) + col);
    float4 total = job.adds_to_out ? place : float4{0, 0, 0, 0};
    for (int rank = 0; rank < ranks; ++rank) {
      const float4 sum = *reinterpret_cast<const float4*>(terms[rank].sums + col);
      const float factor = terms[rank].factor;
      total = {total.x + sum.x * factor, total.y + sum.y * factor, total.z + sum.z * factor, total.w + sum.w * factor};
    }
    place = total;
  }
}

int threads_for(int cols) { return std::min(round_up(divide_up(cols, kThreadCols), kWarpSize), kMostThreads); }

}  // namespace

void group_tokens(Stream& stream, const GroupingJob& job) {
  launch(stream, grouping_kernel, {{1}, kGroupingThreads, sizeof(GroupingCounts)}, job);
}

void quantise_tokens(Stream& stream, const QuantiseJob& job) {
  launch(stream, job.sums.data != nullptr ? quantise_kernel<HiddenSource> : quantise_kernel<InputSource>,
         {{job.tokens.count}, threads_for(job.out.depth), kMostThreads / kWarpSize * sizeof(uint32_t)}, job);
}

void combine_tokens(Stream& stream, const CombineJob& job) {
  launch(stream, combine_kernel, {{job.rows}, threads_for(job.out.cols), kMaxActiveExperts * sizeof(Term)}, job);
}

}  // namespace dunlin::cuda
