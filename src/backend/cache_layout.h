#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "base/layer_math.h"

namespace dunlin {

enum class CacheFormat { kFloat32, kBf16, kFp8 };

std::string_view name_of(CacheFormat format);
size_t bytes_per_value(CacheFormat format);

enum class CachePart { kKey, kValue, kIndexKey };

struct CachedLayer {
  bool sparse = false;
  float key_scale = 1;  // an FP8 cache holds E4M3(x / scale)
  float value_scale = 1;
};

// Where things are in the page pool. A page holds kPageTokens tokens of every layer, as one block for each head of
// each part. The order of the values inside a block is the back end's.
class CacheLayout {
 public:
  CacheLayout(AttentionShape shape, std::vector<CachedLayer> layers, CacheFormat kv, CacheFormat index);

  const AttentionShape& shape() const { return shape_; }
  bool sparse(int layer) const { return layers_[layer].sparse; }
  CacheFormat format(CachePart part) const { return part == CachePart::kIndexKey ? index_ : kv_; }
  float scale(int layer, CachePart part) const;

  size_t page_bytes() const { return layer_offsets_.back(); }
  size_t block_bytes(CachePart part) const;
  size_t block_offset(int page, int layer, CachePart part, int head) const;

 private:
  AttentionShape shape_;
  std::vector<CachedLayer> layers_;
  CacheFormat kv_;
  CacheFormat index_;
  std::vector<size_t> layer_offsets_;
};

}  // namespace dunlin
