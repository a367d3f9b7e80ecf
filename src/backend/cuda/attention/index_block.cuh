#pragma once

#include "backend/cache_layout.h"
#include "backend/cuda/hardware/threads.cuh"

namespace dunlin::cuda {

// Where a byte of a token's index key lies in its block. A block is lines of 128 bytes in the swizzle of
// swizzled_tile(), so one plain copy makes it a tile for either kind of tensor core. Where a key takes two lines, the
// second lines of all tokens follow the first.
DUNLIN_HOST_DEVICE constexpr int index_key_offset(int key_bytes, int token, int byte) {
  constexpr int kLineBytes = 128;
  const int plain = key_bytes > kLineBytes ? (byte / kLineBytes * kPageTokens + token) * kLineBytes + byte % kLineBytes
                                           : token * key_bytes + byte;
  return plain ^ (plain >> 7 & 7) << 4;
}

}  // namespace dunlin::cuda
