#pragma once

#include <cstring>

#include "backend/cache_layout.h"
#include "base/numbers.h"

// One number of a cache block, in any format.
namespace dunlin::host {

inline void store_cache_value(CacheFormat format, float value, uint8_t* place) {
  if (format == CacheFormat::kFp8) {
    *place = float_to_e4m3(value);
  } else if (format == CacheFormat::kBf16) {
    const uint16_t bits = float_to_bf16(value);
    std::memcpy(place, &bits, sizeof bits);
  } else {
    std::memcpy(place, &value, sizeof value);
  }
}

inline float load_cache_value(CacheFormat format, const uint8_t* place) {
  if (format == CacheFormat::kFp8) return e4m3_to_float(*place);
  if (format == CacheFormat::kBf16) return bf16_to_float(place[0] | place[1] << 8);
  float value = 0;
  std::memcpy(&value, place, sizeof value);
  return value;
}

}  // namespace dunlin::host
