#include "backend/cache_layout.h"

#include <array>
#include <utility>

namespace dunlin {

std::string_view name_of(CacheFormat format) {
  constexpr std::array kNames{"float32", "bfloat16", "fp8"};
  return kNames.at(static_cast<size_t>(format));
}

size_t bytes_per_value(CacheFormat format) {
  constexpr std::array<size_t, 3> kBytes{4, 2, 1};
  return kBytes[static_cast<size_t>(format)];
}

CacheLayout::CacheLayout(AttentionShape shape, std::vector<CachedLayer> layers, CacheFormat kv, CacheFormat index)
    : shape_(shape), layers_(std::move(layers)), kv_(kv), index_(index), layer_offsets_{0} {
  for (const CachedLayer& layer : layers_) {
    const size_t index_bytes = layer.sparse ? block_bytes(CachePart::kIndexKey) : 0;
    layer_offsets_.push_back(layer_offsets_.back() + block_bytes(CachePart::kKey) * 2 * shape_.kv_heads + index_bytes);
  }
}

float CacheLayout::scale(int layer, CachePart part) const {
  if (part == CachePart::kIndexKey || kv_ != CacheFormat::kFp8) return 1;
  return part == CachePart::kKey ? layers_[layer].key_scale : layers_[layer].value_scale;
}

size_t CacheLayout::block_bytes(CachePart part) const {
  return bytes_per_value(format(part)) * kPageTokens * shape_.head_dim;
}

size_t CacheLayout::block_offset(int page, int layer, CachePart part, int head) const {
  // A head's values follow its keys, so attention reads them as one run.
  const int block = part == CachePart::kIndexKey ? 2 * shape_.kv_heads : 2 * head + (part == CachePart::kValue ? 1 : 0);
  return page * page_bytes() + layer_offsets_[layer] + block * block_bytes(CachePart::kKey);
}

}  // namespace dunlin
