#pragma once

namespace dunlin::cuda {

// Where a value lies in a block of keys or of values, counted in values. Tokens are plain rows in both formats: the
// attention kernels widen and swizzle them on the way to shared memory.
constexpr int kv_offset(int head_dim, int token, int channel) { return token * head_dim + channel; }

}  // namespace dunlin::cuda
