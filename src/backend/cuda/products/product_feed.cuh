#pragma once

#include "backend/cuda/products/product_items.cuh"
#include "backend/cuda/warp.cuh"

// The warps that fill a product's pipeline: one brings weights, which need no earlier kernel, and the others tokens.
// An item takes a stage for each tile of columns, and then a closing one, with its row factors and its visits.
// The products of ints here are offsets within one tile, or count planes, and wider ones would cost registers.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace dunlin::cuda {

// What the multiplying warps need to know of an item. It comes with the first stage and with the closing one.
struct ItemHeader {
  int col_tiles;
  int tokens;
  int first_token;
  int block;
  int first_plane;
  bool routed;
  std::array<uint8_t, kItemPanels> formats;
};

struct Control {
  std::array<Barrier, kMaxStages> filled, emptied;
  std::array<ItemHeader, kMaxStages> headers;
};
static_assert(sizeof(Control) <= kControlBytes);

// A warp's place in the ring of stages.
class Ring {
 public:
  DUNLIN_DEVICE explicit Ring(const ProductJob& job) : job_(job) {}

  DUNLIN_DEVICE Control& control() const { return *shared_memory<Control>(); }
  DUNLIN_DEVICE int stage() const { return stage_; }
  DUNLIN_DEVICE Barrier& filled() const { return control().filled[stage_]; }
  DUNLIN_DEVICE ItemHeader& header() const { return control().headers[stage_]; }
  DUNLIN_DEVICE uint8_t* tokens() const { return shared_memory<uint8_t>() + kControlBytes + stage_ * job_.stage_bytes; }
  DUNLIN_DEVICE int weights_offset(int panel) const {
    return job_.stage_tokens * kTokenBytes + panel * job_.weight_tile_bytes;
  }
  DUNLIN_DEVICE uint8_t* weights(int panel) const { return tokens() + weights_offset(panel); }

  DUNLIN_DEVICE void wait_until_filled() const { wait_for_phase(filled(), parity_); }
  DUNLIN_DEVICE void wait_until_emptied() const { wait_for_phase(control().emptied[stage_], parity_ ^ 1); }
  // Call it only after using what was read: a bulk copy could overtake a read that is still on its way.
  DUNLIN_DEVICE void release(int stage) const {
    sync_warp();
    if (lane_index() == 0) arrive(control().emptied[stage]);
  }

  DUNLIN_DEVICE void advance() {
    if (++stage_ == job_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  const ProductJob& job_;
  int stage_ = 0;
  int parity_ = 0;
};

// Tokens lie as wgmma wants them, which also spares ldmatrix its bank conflicts.
constexpr int token_offset(int token, int piece) { return token * kTokenBytes + (piece ^ (token & 7)) * 16; }

// Eight lanes of the weights' warp serve each panel.
constexpr int kPanelLanes = kWarpSize / kItemPanels;

DUNLIN_DEVICE int weight_arrivals() { return kItemPanels + (has_bulk_copies() ? 0 : kWarpSize); }

DUNLIN_DEVICE void send_weights(const Ring& ring, const uint8_t* source, int bytes, Reuse reuse) {
  uint8_t* target = ring.weights(lane_index() / kPanelLanes);
  const int own = lane_index() % kPanelLanes;
  if (has_bulk_copies()) {
    if (own != 0) return;
    arrive_expecting(ring.filled(), bytes);
    copy_bulk(target, source, bytes, ring.filled(), reuse);
  } else {
    for (int offset = 16 * own; offset < bytes; offset += 16 * kPanelLanes)
      copy_async(target + offset, source + offset);
    arrive_after_copies(ring.filled());
    if (own == 0) arrive(ring.filled());
  }
}

DUNLIN_DEVICE void feed_weights(const ProductJob& job) {
  Ring ring(job);
  const auto wait_for_room = [&] {
    ring.wait_until_emptied();
    sync_warp();  // or lanes that copy nothing could fall a lap behind
  };
  Item item;
  for (int index = block_index().x; find_item(job, index, item); index += grid_size().x) {
    const Panel panel = find_panel(job, item, lane_index() / kPanelLanes);
    const int bytes = tile_bytes(panel.format);
    const uint8_t* tile = panel.start + size_t{1} * item.first_col_tile * bytes;
    const uint8_t* factors =
        panel.start + factor_offset(panel.format, item.routed ? job.routed.in.cols : job.common.in.cols);
    const Reuse reuse = item.alone ? Reuse::kOnce : Reuse::kLikely;
    const bool early = index == block_index().x && !(item.routed && job.gated);
    const int prefetched = early ? std::min(item.col_tiles, job.stages + job.prefetch_tiles) : 0;

    wait_for_room();
    ItemHeader& header = ring.header();
    if (lane_index() % kPanelLanes == 0)
      header.formats[lane_index() / kPanelLanes] = static_cast<uint8_t>(panel.format);
    if (lane_index() == 0) {
      header.col_tiles = item.col_tiles;
      header.tokens = item.tokens;
      header.first_token = item.first_token;
      header.block = item.block;
      header.first_plane = item.split + (item.routed && job.common_tiles > 0 ? job.splits : 0);
      header.routed = item.routed;
    }
    DUNLIN_NO_UNROLL
    for (int sent = 1; sent <= item.col_tiles; ++sent, tile += bytes) {
      send_weights(ring, tile, bytes, reuse);
      if (sent == job.stages) {
        DUNLIN_NO_UNROLL
        for (int ahead = 1 + lane_index() % kPanelLanes; sent + ahead <= prefetched; ahead += kPanelLanes) {
          prefetch_to_l2(tile + ahead * bytes, bytes);
        }
      }
      ring.advance();
      wait_for_room();
    }
    if (lane_index() == 0 && &header != &ring.header()) ring.header() = header;
    send_weights(ring, factors, kFactorBytes, reuse);
    ring.advance();
  }
}

// The warps take turns at four lines. Lines past an item's tokens keep their old bytes, which reach no stored sum.
template <int kWarps, int kMostTokens>
DUNLIN_DEVICE void feed_tokens(const ProductJob& job, int warp) {
  constexpr int kRounds = divide_up(kMostTokens, 4 * kWarps);
  static_assert(kRounds <= 16);
  const int lane = lane_index();
  const auto token_of = [&](int round, int line) { return (round * kWarps + warp) * 4 + line; };
  Ring ring(job);
  Item item;
  wait_for_earlier_kernels();
  for (int index = block_index().x; find_item(job, index, item); index += grid_size().x) {
    const OperandRows in = item.routed ? job.routed.in : job.common.in;
    // Where the lines start, in pieces of 16 bytes. Lanes hold them for each other, to save registers.
    std::array<uint32_t, divide_up(kRounds, 8)> starts;
    DUNLIN_UNROLL
    for (int held = 0; held < divide_up(kRounds, 8); ++held) {
      const int token = item.first_token + std::min(token_of(8 * held + lane / 4, lane % 4), item.tokens - 1);
      starts[held] = (item.routed && job.gated ? job.visits[token].row : token) * (in.stride / 8);
    }
    const uint4* source = reinterpret_cast<const uint4*>(in.data) + item.first_col_tile * 8 + lane % 8;
    for (int tile = 0; tile < item.col_tiles; ++tile, source += 8, ring.advance()) {
      ring.wait_until_emptied();
      // Lines two rounds apart are swizzled alike.
      DUNLIN_NO_UNROLL
      for (int pair = 0; token_of(2 * pair, 0) < item.tokens; ++pair) {
        const uint32_t held = pair < 4 ? starts.front() : starts.back();
        DUNLIN_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const uint32_t start = shuffle(held, (pair % 4 * 2 + odd) * 4 + lane / 8);
          uint8_t* line = ring.tokens() + token_offset(token_of(odd, lane / 8), lane % 8);
          if (token_of(2 * pair + odd, lane / 8) < item.tokens) {
            copy_async(line + pair * 8 * kWarps * kTokenBytes, source + start);
          }
        }
      }
      arrive_after_copies(ring.filled());
    }
    ring.wait_until_emptied();
    const int visits = item.routed && !job.gated ? item.tokens : 0;
    for (int token = warp * kWarpSize + lane; token < visits; token += kWarps * kWarpSize) {
      copy_async(ring.tokens() + token * sizeof(Visit), job.visits + item.first_token + token);
    }
    arrive_after_copies(ring.filled());
    ring.advance();
  }
}

}  // namespace dunlin::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
