#include "backend/cuda/hardware/wgmma.cuh"
#include "backend/cuda/products/activate.cuh"
#include "backend/cuda/products/product_feed.cuh"
#include "backend/cuda/products/weight_tile.cuh"

// Weights are the tensor cores' left operand, which they take from registers, so each is decoded once for a whole tile
// of tokens. Two warpgroups multiply; each has two panels of an item, and each warp one strip of both.
// The products of ints here are offsets within one tile, or count planes, and wider ones would cost registers.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace dunlin::cuda {
namespace {

constexpr int kMultiplyingWarps = 8;

constexpr int token_warps(ProductKernel kernel) { return kernel == ProductKernel::kFewTokens ? 1 : 3; }
constexpr int threads_of(ProductKernel kernel) { return (kMultiplyingWarps + 1 + token_warps(kernel)) * kWarpSize; }

template <int kTokens>
using ItemSums = std::array<std::array<Sums, kTokens / 8>, 2>;

struct Share {
  int first_panel;
  int strip;
  int lane;
};

using Formats = std::array<WeightFormat, 2>;

DUNLIN_DEVICE Formats formats_of(const ItemHeader& header, const Share& share) {
  const auto format = [&](int panel) {
    return static_cast<WeightFormat>(shuffle(int{header.formats[share.first_panel + panel]}, 0));
  };
  return {format(0), format(1)};
}

DUNLIN_DEVICE std::array<TileReader, 2> readers_of(const Ring& ring, const Share& share, Formats formats) {
  return {TileReader(formats[0], ring.weights_offset(share.first_panel), share.strip, share.lane),
          TileReader(formats[1], ring.weights_offset(share.first_panel + 1), share.strip, share.lane)};
}

template <int kMost>
DUNLIN_DEVICE void run_mma(Ring& ring, const Share& share, Formats formats, int tokens, ItemSums<kMost>& sums) {
  const auto readers = readers_of(ring, share, formats);
  const std::array pieces{computed_here(token_offset(share.lane % 8, share.lane / 8)),
                          computed_here(token_offset(share.lane % 8, 4 + share.lane / 8))};
  // Two steps in each Fragment.
  const auto load_tokens = [&](int eight) {
    const uint8_t* lines = ring.tokens() + eight * 8 * kTokenBytes;
    return std::array{load_matrices(lines + pieces[0]), load_matrices(lines + pieces[1])};
  };
  std::array<TileReader::Words, 2> weights{};
  int left = shuffle(ring.header().col_tiles, 0);
  DUNLIN_NO_UNROLL
  do {
    ring.wait_until_filled();
    readers[0].read(ring.tokens(), weights[0]);
    readers[1].read(ring.tokens(), weights[1]);
    auto inputs = load_tokens(0);
    readers[0].decode(weights[0]);
    readers[1].decode(weights[1]);
    DUNLIN_UNROLL
    for (int eight = 0; eight < kMost / 8; ++eight) {
      if (16 * eight == kMost && 8 * eight >= tokens) break;
      if (eight > 0) inputs = load_tokens(eight);
      DUNLIN_UNROLL
      for (int i = 0; i < 2 * kTileSteps; ++i) {
        const int step = i / 2;
        const Fragment& both = inputs[step / 2];
        mma(sums[i % 2][eight], weights[i % 2].chunks[step], both[step % 2 == 0 ? 0 : 2], both[step % 2 == 0 ? 1 : 3]);
      }
    }
    ring.release(ring.stage());
    ring.advance();
  } while (--left > 0);
}

// With few tokens, instructions run short soon after bandwidth does, so the usual formats get loops of their own.
template <int kMost>
DUNLIN_DEVICE void multiply_with_mma(Ring& ring, const Share& share, int tokens, ItemSums<kMost>& sums) {
  const Formats formats = formats_of(ring.header(), share);
  if constexpr (kMost == most_tokens(ProductKernel::kFewTokens)) {
    const auto both = [&](WeightFormat format) { return formats[0] == format && formats[1] == format; };
    using enum WeightFormat;
    if (both(kNvfp4)) return run_mma<kMost>(ring, share, {kNvfp4, kNvfp4}, tokens, sums);
    if (both(kMxfp8)) return run_mma<kMost>(ring, share, {kMxfp8, kMxfp8}, tokens, sums);
  }
  run_mma<kMost>(ring, share, formats, tokens, sums);
}

// Takes the narrowest instruction that holds the tokens. One panel is decoded while the other is multiplied.
template <int kMost, int kTokens = token_multiple(ProductKernel::kWgmma)>
DUNLIN_DEVICE void multiply_with_wgmma(Ring& ring, const Share& share, int tokens, ItemSums<kMost>& sums) {
  if constexpr (kTokens < kMost) {
    constexpr int kWider = kTokens + token_multiple(ProductKernel::kWgmma);
    if (tokens > kTokens) return multiply_with_wgmma<kMost, kWider>(ring, share, tokens, sums);
  }
  const auto readers = readers_of(ring, share, formats_of(ring.header(), share));
  const auto pin_sums = [&] {
    DUNLIN_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) pin_registers(sums[i % 2][i / 2]);
  };
  std::array<TileReader::Words, 2> weights{};
  const auto decode = [&](int panel) {
    readers[panel].read(ring.tokens(), weights[panel]);
    readers[panel].decode(weights[panel]);
    DUNLIN_UNROLL
    for (Fragment& fragment : weights[panel].chunks) pin_registers(fragment);
  };
  const auto multiply = [&](int panel) {
    begin_wgmma();
    DUNLIN_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      wgmma<kTokens>(sums[panel].data(), weights[panel].chunks[step],
                     swizzled_tile(ring.tokens()) + uint64_t{2} * step);
    }
    commit_wgmma();
  };
  int left = shuffle(ring.header().col_tiles, 0);
  pin_sums();
  fence_async_proxy();
  decode(0);
  // Nothing is in flight from one turn to the next: with several such loops, ptxas would run out of registers.
  DUNLIN_NO_UNROLL
  do {
    multiply(0);
    decode(1);
    multiply(1);
    const int used = ring.stage();
    ring.advance();
    ring.wait_until_filled();
    fence_async_proxy();
    wait_for_wgmma<1>();
    decode(0);  // for nothing, if this is the closing stage
    wait_for_wgmma<0>();
    ring.release(used);
  } while (--left > 0);
  pin_sums();
}

// A lane holds two neighbouring rows of each panel, for two of each eight tokens.
template <int kTokens>
DUNLIN_DEVICE void store_sums(const ProductJob& job, const Ring& ring, const Share& share,
                              const ItemSums<kTokens>& sums) {
  const ItemHeader header = ring.header();
  const int row = share.strip * kStripRows + share.lane / 4 * 2;
  const std::array factors{*reinterpret_cast<const float2*>(ring.weights(share.first_panel) + row * sizeof(float)),
                           *reinterpret_cast<const float2*>(ring.weights(share.first_panel + 1) + row * sizeof(float))};
  // Tokens count from the lane's first, which keeps them constants and out of registers.
  const int lane_token = share.lane % 4 * 2;
  const int first_token = header.first_token + lane_token;
  const int tokens = header.tokens - lane_token;
  const auto for_each_token = [&](const auto& store) {
    DUNLIN_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      // The branch also stops the compiler from starting all tokens at once, and running out of registers.
      if (i % 4 == 0 && token >= header.tokens) return;
      const auto values = [&](int panel) {
        return float2{sums[panel][i / 2][i % 2] * factors[panel].x, sums[panel][i / 2][i % 2 + 2] * factors[panel].y};
      };
      store(token, token < tokens, values(0), values(1));
    }
  };

  if (job.gated) {
    const OperandRows hidden = header.routed ? job.routed.hidden : job.common.hidden;
    uint16_t* first = hidden.row(first_token) + (header.block * 2 + share.first_panel / 2) * kPanelRows + row;
    for_each_token([&](int token, bool present, float2 gate, float2 up) {
      const uint32_t pair = bf16_pair(activate(job.activation, gate.x, up.x), activate(job.activation, gate.y, up.y));
      if (present) *reinterpret_cast<uint32_t*>(first + token * hidden.stride) = pair;
    });
    return;
  }
  const int col = (header.block * kItemPanels + share.first_panel) * kPanelRows + row;
  const Visit* visits = reinterpret_cast<const Visit*>(ring.tokens()) + lane_token;
  float* first = job.out.data + header.first_plane * job.plane_stride + col;
  for_each_token([&](int token, bool present, float2 left, float2 right) {
    if (!present) return;
    const Visit visit = header.routed ? visits[token] : Visit{first_token + token, 0, 1};
    float* place = first + visit.rank * job.splits * job.plane_stride + size_t{1} * visit.row * job.out.stride;
    if (col < job.out.cols) *reinterpret_cast<float2*>(place) = {left.x * visit.weight, left.y * visit.weight};
    if (col + kPanelRows < job.out.cols) {
      *reinterpret_cast<float2*>(place + kPanelRows) = {right.x * visit.weight, right.y * visit.weight};
    }
  });
}

template <ProductKernel kKernel>
DUNLIN_KERNEL(threads_of(kKernel), kKernel == ProductKernel::kFewTokens ? 2 : 1)
product_kernel(const ProductJob job) {
  constexpr bool kWgmma = kKernel == ProductKernel::kWgmma;
  constexpr int kTokenThreads = token_warps(kKernel) * kWarpSize;
  if (kWgmma && !has_wgmma()) return;
  const bool reads_new_tiles = job.gated && job.tiles != nullptr;
  if (!reads_new_tiles) let_next_kernel_start();
  Ring ring(job);
  if (thread_index() < job.stages) {
    init_barrier(ring.control().filled[thread_index()], weight_arrivals() + kTokenThreads);
    init_barrier(ring.control().emptied[thread_index()], kMultiplyingWarps);
  }
  sync_block();

  const int warp = warp_index();
  if (warp >= kMultiplyingWarps) {
    if constexpr (kWgmma) release_registers<40>();
    if (warp == kMultiplyingWarps) {
      feed_weights(job);
    } else {
      feed_tokens<token_warps(kKernel), most_tokens(kKernel)>(job, warp - kMultiplyingWarps - 1);
    }
    // A thread must outlive its copies.
    commit_copies();
    wait_for_copies<0>();
  } else {
    if constexpr (kWgmma) claim_registers<232>();
    wait_for_earlier_kernels();
    if (reads_new_tiles) let_next_kernel_start();
    for (int left = divide_up(count_items(job) - block_index().x, grid_size().x); left > 0; --left) {
      ring.wait_until_filled();
      const Share share{warp / kStrips * 2, warp % kStrips, lane_index()};
      ItemSums<most_tokens(kKernel)> sums{};
      const int tokens = shuffle(ring.header().tokens, 0);
      if constexpr (kWgmma) {
        multiply_with_wgmma<most_tokens(kKernel)>(ring, share, tokens, sums);
      } else {
        multiply_with_mma<most_tokens(kKernel)>(ring, share, tokens, sums);
      }
      ring.wait_until_filled();
      store_sums<most_tokens(kKernel)>(job, ring, share, sums);
      ring.release(ring.stage());
      ring.advance();
    }
  }
}

}  // namespace

void launch_product(Stream& stream, ProductKernel kernel, int blocks, const ProductJob& job) {
  constexpr std::array kKernels{product_kernel<ProductKernel::kFewTokens>, product_kernel<ProductKernel::kManyTokens>,
                                product_kernel<ProductKernel::kWgmma>};
  const int shared_bytes = kControlBytes + job.stages * job.stage_bytes;
  launch(stream, kKernels[static_cast<int>(kernel)], {{blocks}, threads_of(kernel), shared_bytes}, job);
}

}  // namespace dunlin::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
