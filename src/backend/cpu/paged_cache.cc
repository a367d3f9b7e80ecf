#include "backend/cpu/paged_cache.h"

#include <cstring>
#include <stdexcept>

#include "backend/host/cache_values.h"

namespace dunlin::cpu {

PagedCache::PagedCache(const Kernels& kernels, const BackendPlan& plan, host::Arena& arena)
    : kernels_(kernels), layout_(plan.cache), pages_(arena.allocate(plan.pages * plan.cache.page_bytes())) {
  const TileLayout& tile = kernels.tile;
  const int dim = layout_.shape().head_dim;
  for (const CachePart part : {CachePart::kKey, CachePart::kValue, CachePart::kIndexKey}) {
    if (layout_.format(part) == CacheFormat::kFloat32) throw std::logic_error("the cpu back end has no float32 cache");
    const bool values = part == CachePart::kValue;
    const auto as_input = [&](int index) { return tile.input_offset(encoding(part), index); };
    const auto as_output = [&](int index) {
      return index / tile.width * tile.code_bytes(encoding(part), values ? kPageTokens : dim) +
             tile.output_offset(encoding(part), index % tile.width);
    };
    Offsets& table = offsets_[static_cast<size_t>(part)];
    for (int token = 0; token < kPageTokens; ++token) table.token[token] = values ? as_input(token) : as_output(token);
    for (int channel = 0; channel < dim; ++channel)
      table.channel[channel] = values ? as_output(channel) : as_input(channel);
  }
}

Encoding PagedCache::encoding(CachePart part) const {
  return layout_.format(part) == CacheFormat::kFp8 ? Encoding::kE4m3 : Encoding::kBf16;
}

void PagedCache::clear_values(int page, int layer) const {
  for (int head = 0; head < layout_.shape().kv_heads; ++head) {
    std::memset(block(page, layer, CachePart::kValue, head), 0, layout_.block_bytes(CachePart::kValue));
  }
}

void PagedCache::store(int page, int layer, CachePart part, int head, int token, const float* values) const {
  const Offsets& table = offsets(part);
  const float scale = layout_.scale(layer, part);
  const int dim = layout_.shape().head_dim;
  uint8_t* start = block(page, layer, part, head) + table.token[token];
  if (layout_.format(part) == CacheFormat::kFp8) {
    for (int i = 0; i < dim; ++i)
      host::store_cache_value(CacheFormat::kFp8, values[i] / scale, start + table.channel[i]);
  } else {
    for (int i = 0; i < dim; ++i) host::store_cache_value(CacheFormat::kBf16, values[i], start + table.channel[i]);
  }
}

std::vector<float> PagedCache::read(int page, int layer, CachePart part, int head, int token) const {
  const uint8_t* start = block(page, layer, part, head) + offsets(part).token[token];
  std::vector<float> values(layout_.shape().head_dim);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] =
        host::load_cache_value(layout_.format(part), start + offsets(part).channel[i]) * layout_.scale(layer, part);
  }
  return values;
}

void PagedCache::score(CachePart part, const uint8_t* keys, int tokens, const uint8_t* queries, int rows, float* scores,
                       const uint8_t* upcoming) const {
  for (int token = 0; token < tokens; token += kernels_.tile.width) {
    const size_t offset = offsets(part).token[token];
    kernels_.multiply({encoding(part), layout_.shape().head_dim, keys + offset, nullptr, upcoming + offset}, queries,
                      rows, scores + token, kPageTokens, false);
  }
}

void PagedCache::add_values(const uint8_t* values, int tokens, const uint8_t* weights, int rows, float* out,
                            const uint8_t* upcoming) const {
  const int dim = layout_.shape().head_dim;
  const int depth = round_up(tokens, kDepthMultiple);
  for (int channel = 0; channel < dim; channel += kernels_.tile.width) {
    const size_t offset = offsets(CachePart::kValue).channel[channel];
    kernels_.multiply({encoding(CachePart::kValue), depth, values + offset, nullptr, upcoming + offset}, weights, rows,
                      out + channel, dim, true);
  }
}

}  // namespace dunlin::cpu
