#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cache_layout.h"

namespace dunlin::cuda {

// One layer's share of the page pool, for kernels. The pool is never cleared: past a sequence's end a block may hold
// anything, NaN included.
struct LayerCache {
  LayerCache(const CacheLayout& layout, uint8_t* pool, int layer)
      : shape(layout.shape()),
        kv_format(layout.format(CachePart::kKey)),
        index_format(layout.format(CachePart::kIndexKey)),
        key_scale(layout.scale(layer, CachePart::kKey)),
        value_scale(layout.scale(layer, CachePart::kValue)),
        page_bytes(layout.page_bytes()),
        block_bytes(layout.block_bytes(CachePart::kKey)),
        first_keys(pool + layout.block_offset(0, layer, CachePart::kKey, 0)),
        first_index_keys(pool + layout.block_offset(0, layer, CachePart::kIndexKey, 0)) {}

  constexpr uint8_t* keys(size_t page, size_t head) const {
    return first_keys + page * page_bytes + 2 * head * block_bytes;
  }
  constexpr uint8_t* values(size_t page, size_t head) const { return keys(page, head) + block_bytes; }
  constexpr uint8_t* index_keys(size_t page) const { return first_index_keys + page * page_bytes; }

  AttentionShape shape;
  CacheFormat kv_format, index_format;
  float key_scale, value_scale;
  size_t page_bytes, block_bytes;
  uint8_t* first_keys;
  uint8_t* first_index_keys;
};

}  // namespace dunlin::cuda
