#pragma once

#include "backend/cuda/attention/attend_launches.h"
#include "backend/cuda/attention/kv_tile.cuh"

namespace dunlin::cuda {

struct DenseArguments {
  AttendCall call;
  Spans spans;
  Parts parts;
};

// What a block of threads does in dense prefill: a tile of one KV head's (row, query head) pairs, over a piece of the
// keys. Each warp has 16 pairs. Those past the span's end repeat its last.
template <class Kv, int kTilePairs>
class DenseJob {
 public:
  DUNLIN_DEVICE explicit DenseJob(const DenseArguments& arguments)
      : call_(arguments.call), span_(arguments.spans.with_job(block_index().x)) {
    const int job = block_index().x - span_.first_job;
    const int kv_heads = call_.cache.shape.kv_heads;
    const int span_pairs = span_.rows * call_.groups.size;
    kv_head_ = job % kv_heads;
    piece_ = job / kv_heads % span_.pieces;
    // The longest tiles go first.
    first_pair_ = (divide_up(span_pairs, kTilePairs) - 1 - job / kv_heads / span_.pieces) * kTilePairs;
    pairs = std::min(span_pairs - first_pair_, kTilePairs);
    first_position_ = position(0);
    tokens_ = position(pairs - 1) + 1;
    const int blocks = divide_up(tokens_, int{kPageTokens});
    first_block = piece_ * blocks / span_.pieces;
    end_block = (piece_ + 1) * blocks / span_.pieces;
  }

  DUNLIN_DEVICE const uint8_t* keys(int block) const {
    return call_.cache.keys(call_.step.pages(span_.slot)[block], kv_head_);
  }
  DUNLIN_DEVICE int tokens_from(int block) const { return tokens_ - block * kPageTokens; }
  DUNLIN_DEVICE const float* query(int pair) const {
    return call_.heads.row(span_.first_row + row(pair)) + static_cast<ptrdiff_t>(head(pair) * Kv::kDim);
  }
  static DUNLIN_DEVICE int own_pair(int half) { return thread_index() / kWarpSize * 16 + fragment_row(half); }

  DUNLIN_DEVICE void mask(Sums (&scores)[kScoreTiles], int block) const {
    const int start = block * kPageTokens;
    if (start + kPageTokens - 1 <= first_position_) return;
    mask_scores(scores, position(own_pair(0)) - start, position(own_pair(1)) - start);
  }

  DUNLIN_DEVICE void write(const Sums (&sums)[Kv::kDim / 8], const Softmax& softmax, const Parts& parts) const {
    DUNLIN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const PartTotals totals = softmax.totals(half);
      const int pair = own_pair(half);
      if (pair >= pairs) continue;
      if (span_.pieces == 1) {
        const float scale = call_.cache.value_scale * fast_inverse(totals.sum);
        uint16_t* out = call_.out.row(span_.first_row + row(pair)) + (head(pair) * Kv::kDim + fragment_column());
        DUNLIN_UNROLL
        for (int tile = 0; tile < Kv::kDim / 8; ++tile, out += 8) {
          *reinterpret_cast<uint32_t*>(out) = bf16_pair(sums[tile][2 * half] * scale, sums[tile][2 * half + 1] * scale);
        }
      } else {
        const int part =
            (span_.first_scratch + row(pair) * span_.pieces + piece_) * call_.cache.shape.query_heads + head(pair);
        float* out = parts.values + (part * Kv::kDim + fragment_column());
        DUNLIN_UNROLL
        for (int tile = 0; tile < Kv::kDim / 8; ++tile, out += 8) {
          *reinterpret_cast<float2*>(out) = {sums[tile][2 * half], sums[tile][2 * half + 1]};
        }
        if (fragment_column() == 0) parts.totals[part] = totals;
      }
    }
  }

  int pairs, first_block, end_block;

 private:
  DUNLIN_DEVICE int in_span(int pair) const { return first_pair_ + std::min(pair, pairs - 1); }
  DUNLIN_DEVICE int row(int pair) const { return in_span(pair) / call_.groups.size; }
  DUNLIN_DEVICE int head(int pair) const { return kv_head_ * call_.groups.size + in_span(pair) % call_.groups.size; }
  DUNLIN_DEVICE int position(int pair) const { return span_.first_position + row(pair); }

  const AttendCall& call_;
  Span span_;
  int kv_head_, piece_, first_pair_, first_position_, tokens_;
};

}  // namespace dunlin::cuda
