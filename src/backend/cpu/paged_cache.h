#pragma once

#include <array>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/host/memory.h"

namespace dunlin::cpu {

// The page pool, laid out as tiles. Keys are weights with an output for each token; values are weights with an input
// for each token.
class PagedCache {
 public:
  PagedCache(const Kernels& kernels, const BackendPlan& plan, host::Arena& arena);

  const CacheLayout& layout() const { return layout_; }
  uint8_t* block(int page, int layer, CachePart part, int head) const {
    return pages_ + layout_.block_offset(page, layer, part, head);
  }

  // Must precede a page's first store. Unwritten values get zero weight, but a NaN left by another request would
  // survive that.
  void clear_values(int page, int layer) const;
  void store(int page, int layer, CachePart part, int head, int token, const float* values) const;
  std::vector<float> read(int page, int layer, CachePart part, int head, int token) const;

  // scores[row * kPageTokens + token] = queries[row] . keys[token], for at least the first `tokens`. Cache scales are
  // left to the caller, and `upcoming` is the block to fetch meanwhile.
  void score(CachePart part, const uint8_t* keys, int tokens, const uint8_t* queries, int rows, float* scores,
             const uint8_t* upcoming) const;
  // out[row * head_dim + channel] += weights[row] . values[.., channel]; weights past `tokens` are zero.
  void add_values(const uint8_t* values, int tokens, const uint8_t* weights, int rows, float* out,
                  const uint8_t* upcoming) const;

 private:
  // A value is at the sum of its token's and its channel's offsets.
  struct Offsets {
    std::array<uint32_t, kPageTokens> token;
    std::array<uint32_t, host::kMaxHeadDim> channel;
  };

  Encoding encoding(CachePart part) const;
  const Offsets& offsets(CachePart part) const { return offsets_[static_cast<size_t>(part)]; }

  const Kernels& kernels_;
  const CacheLayout& layout_;
  uint8_t* pages_;
  std::array<Offsets, 3> offsets_{};
};

}  // namespace dunlin::cpu
