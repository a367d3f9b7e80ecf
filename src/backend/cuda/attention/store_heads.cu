#include <array>
#include <cmath>
#include <numbers>

#include "backend/backend.h"
#include "backend/cuda/attention/index_block.cuh"
#include "backend/cuda/attention/kv_block.cuh"
#include "backend/cuda/attention/store_heads.h"
#include "backend/cuda/warp.cuh"

// Each lane holds four channels, so a warp takes a "span" of 128 columns at a time: one head, or two small ones.
namespace dunlin::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSpanCols = 4 * kWarpSize;
constexpr int kMostPairs = 64;
// From this many rows on, bytes in flight matter more than the time to the first store.
constexpr int kManyRows = 128;
constexpr int kSpansForManyRows = 4;

using Channels = std::array<float, 4>;

struct StoreArguments {
  StepView step;
  LayerCache cache;
  HeadWeights weights;
  Summands projection;
  FloatRows heads;
  HeadColumns columns;
  int width;
  float inverse_key_scale, inverse_value_scale;
  int row_blocks = 0;
};

struct WarpMemory {
  float4 span[kWarpSize];
  float2 turns[kMostPairs];
};

// The cosine and sine. The library's own keep a slow path with local memory for angles this large.
DUNLIN_DEVICE float2 turn_by(float angle) {
  const double quarters = angle * (2 / std::numbers::pi);
  const int whole = static_cast<int>(rint(quarters));
  const auto x = static_cast<float>((quarters - whole) * (std::numbers::pi / 2));
  const float s = x * x;
  // Taylor's series, whose next terms are below 2^-28 within an eighth of a turn.
  const float sine = x + x * s * (-1.0F / 6 + s * (1.0F / 120 + s * (-1.0F / 5040 + s * (1.0F / 362880))));
  const float cosine =
      1 + s * (-0.5F + s * (1.0F / 24 + s * (-1.0F / 720 + s * (1.0F / 40320 + s * (-1.0F / 3628800)))));
  const float2 turn = (whole & 1) != 0 ? float2{-sine, cosine} : float2{cosine, sine};
  return (whole & 2) != 0 ? float2{-turn.x, -turn.y} : turn;
}

// A lane's channel i becomes itself * cosines[i] + its partner * sines[i].
struct Rotation {
  Channels cosines, sines;
  std::array<int, 4> partners;  // in the span
};

DUNLIN_DEVICE Rotation rotation_at(int position, const HeadWeights& weights, int first_channel, WarpMemory& memory) {
  const int pairs = weights.rotary_pairs;
  DUNLIN_NO_UNROLL
  for (int pair = lane_index(); pair < pairs; pair += kWarpSize) {
    memory.turns[pair] = turn_by(rounded_product(static_cast<float>(position), weights.rotary_frequencies[pair]));
  }
  sync_warp();
  Rotation rotation;
  DUNLIN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int channel = first_channel + i;
    const bool first = channel < pairs;
    const bool turned = channel < 2 * pairs;
    const float2 turn = turned ? memory.turns[first ? channel : channel - pairs] : float2{1, 0};
    rotation.cosines[i] = turn.x;
    rotation.sines[i] = first ? -turn.y : turn.y;
    rotation.partners[i] = 4 * lane_index() + i + (first ? pairs : turned ? -pairs : 0);
  }
  return rotation;
}

DUNLIN_DEVICE const float* norm_of(const StoreArguments& arguments, int col) {
  const auto& [key, value, index_query, index_key, end] = arguments.columns;
  const HeadWeights& weights = arguments.weights;
  if (col < value) return col < key ? weights.query_norm : weights.key_norm;
  if (col < index_query) return nullptr;
  return col < index_key ? weights.index_query_norm : weights.index_key_norm;
}

DUNLIN_DEVICE void store_in_cache(uint8_t* place, bool fp8, const Channels& x, float factor) {
  if (fp8) {
    *reinterpret_cast<uint32_t*>(place) =
        e4m3_pair(x[0] * factor, x[1] * factor) | uint32_t{e4m3_pair(x[2] * factor, x[3] * factor)} << 16;
  } else {
    *reinterpret_cast<uint2*>(place) = {bf16_pair(x[0], x[1]), bf16_pair(x[2], x[3])};
  }
}

template <int kDim>
DUNLIN_DEVICE void store(const StoreArguments& arguments, int row, int page, int token, int col, const Channels& x) {
  const auto& [key, value, index_query, index_key, end] = arguments.columns;
  const LayerCache& cache = arguments.cache;
  const int channel = col % kDim;
  if (col < key || (col >= index_query && col < index_key)) {
    *reinterpret_cast<float4*>(arguments.heads.row(row) + col) = {x[0], x[1], x[2], x[3]};
  } else if (col < index_query) {
    const bool fp8 = cache.kv_format == CacheFormat::kFp8;
    uint8_t* block = col < value ? cache.keys(page, (col - key) / kDim) : cache.values(page, (col - value) / kDim);
    const int offset = kv_offset(kDim, token, channel) * (fp8 ? 1 : 2);
    store_in_cache(block + offset, fp8, x, col < value ? arguments.inverse_key_scale : arguments.inverse_value_scale);
  } else {
    const int bytes = cache.index_format == CacheFormat::kFp8 ? 1 : 2;
    store_in_cache(cache.index_keys(page) + index_key_offset(kDim * bytes, token, channel * bytes), bytes == 1, x, 1);
  }
}

// With several spans for each warp, the projection has one plane.
template <int kDim, int kSpans>
DUNLIN_KERNEL(kThreads, 8)
store_heads_kernel(const StoreArguments arguments) {
  let_next_kernel_start();
  const int row = block_index().x / arguments.row_blocks;
  const int warp = warp_index();
  WarpMemory& memory = shared_memory<WarpMemory>()[warp];
  const int first_col =
      (block_index().x % arguments.row_blocks * kWarps + warp) * kSpans * kSpanCols + 4 * lane_index();
  const int first_channel = first_col % kDim;
  const RowPlace place = arguments.step.places[row];

  float4 spans[kSpans]{};
  if constexpr (kSpans > 1) {
    wait_for_earlier_kernels();
    DUNLIN_UNROLL
    for (int i = 0; i < kSpans; ++i) {
      const int col = first_col + i * kSpanCols;
      if (col < arguments.width) spans[i] = *reinterpret_cast<const float4*>(arguments.projection.first.row(row) + col);
    }
  }
  if (place.slot == kNoSlot) return wait_for_earlier_kernels();
  const int page = arguments.step.pages(place.slot)[place.position / kPageTokens];
  const Rotation rotation = rotation_at(place.position, arguments.weights, first_channel, memory);

  DUNLIN_UNROLL
  for (int i = 0; i < kSpans; ++i) {
    const int col = first_col + i * kSpanCols;
    const float* norm = norm_of(arguments, col);
    const float4 weight = norm != nullptr ? *reinterpret_cast<const float4*>(norm + first_channel) : float4{1, 1, 1, 1};
    if constexpr (kSpans == 1) {
      wait_for_earlier_kernels();
      if (col < arguments.width) spans[i] = sum_planes(arguments.projection, row, col);
    }
    const float4 in = spans[i];
    const float squares = sum_over_lanes<kDim / 4>(in.x * in.x + in.y * in.y + in.z * in.z + in.w * in.w);
    const float scale = norm != nullptr ? inverse_sqrt(squares / kDim + arguments.weights.epsilon) : 1;
    Channels x{in.x * scale * weight.x, in.y * scale * weight.y, in.z * scale * weight.z, in.w * scale * weight.w};

    if (i > 0) sync_warp();
    memory.span[lane_index()] = {x[0], x[1], x[2], x[3]};
    sync_warp();
    const bool is_value = col >= arguments.columns.value && col < arguments.columns.index_query;
    bool finite = true;
    DUNLIN_UNROLL
    for (int c = 0; c < 4; ++c) {
      const float partner = reinterpret_cast<const float*>(memory.span)[rotation.partners[c]];
      if (!is_value) x[c] = x[c] * rotation.cosines[c] + partner * rotation.sines[c];
      finite &= fabsf(x[c]) < INFINITY;
    }
    if (col >= arguments.width) continue;
    store<kDim>(arguments, row, page, place.position % kPageTokens, col, x);
    // An FP8 cache, or the choice of blocks, could hide this from the logits.
    if (!finite) atomic_or(arguments.step.damaged + place.slot, 1);
  }
}

template <int kSpans>
void launch_store(Stream& stream, StoreArguments arguments) {
  arguments.row_blocks = divide_up(arguments.width, kWarps * kSpans * kSpanCols);
  const Grid grid{arguments.step.rows * arguments.row_blocks};
  launch(stream,
         arguments.cache.shape.head_dim == 128 ? store_heads_kernel<128, kSpans> : store_heads_kernel<64, kSpans>,
         {grid, kThreads, kWarps * sizeof(WarpMemory)}, arguments);
}

}  // namespace

void norm_rotate_store(Stream& stream, const StepShape& step, const LayerCache& cache, const HeadWeights& weights,
                       const Summands& projection, FloatRows heads) {
  if (step.view.rows == 0) return;
  const HeadColumns columns(cache.shape);
  const int width = weights.index_key_norm != nullptr ? columns.end : columns.index_query;
  const StoreArguments arguments{
      step.view, cache, weights, projection, heads, columns, width, 1 / cache.key_scale, 1 / cache.value_scale};
  if (step.view.rows >= kManyRows && projection.planes == 1) return launch_store<kSpansForManyRows>(stream, arguments);
  launch_store<1>(stream, arguments);
}

std::vector<float> read_cached_head(Stream& stream, const LayerCache& cache, int page, CachePart part, int head,
                                    int token) {
  const bool index = part == CachePart::kIndexKey;
  const bool key = part == CachePart::kKey;
  const int dim = cache.shape.head_dim;
  const int bytes = static_cast<int>(bytes_per_value(index ? cache.index_format : cache.kv_format));
  std::vector<uint8_t> block(size_t{kPageTokens} * dim * bytes);
  const uint8_t* kv = key ? cache.keys(page, head) : cache.values(page, head);
  stream.copy(block.data(), index ? cache.index_keys(page) : kv, block.size());
  stream.wait();

  const float kv_scale = key ? cache.key_scale : cache.value_scale;
  std::vector<float> values(dim);
  for (int channel = 0; channel < dim; ++channel) {
    const int at =
        index ? index_key_offset(dim * bytes, token, channel * bytes) : kv_offset(dim, token, channel) * bytes;
    values[channel] = bytes == 1 ? e4m3_to_float(block[at]) : bf16_to_float(block[at] | block[at + 1] << 8);
    if (!index) values[channel] *= kv_scale;
  }
  return values;
}

}  // namespace dunlin::cuda
