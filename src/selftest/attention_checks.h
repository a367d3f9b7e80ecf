#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

struct CacheCase {
  AttentionShape shape;
  CacheFormat format;
  CacheFormat index_format;
  uint64_t untouched_bytes = uint64_t{1} << 32;  // at the start of the pool, so that 32-bit offsets fail
};

// Rows at the end of a sequence.
struct Ending {
  int length;
  int rows;
};

struct AttentionCase {
  CacheCase cache;
  BlockSelection rule;  // no top_blocks: dense
  std::vector<Ending> endings;
};

// Stores heads as they are: there is no rotation, and an epsilon that swamps the sum of squares undoes each norm.
struct IdleTransform {
  IdleTransform(Backend& backend, int head_dim);

  std::unique_ptr<Vector> norm, frequencies;
  HeadTransform transform;
};

// `pairs` of channels are rotated.
double check_store(const Subject& subject, const CacheCase& cache, int pairs, bool norms);
double check_attention(const Subject& subject, const AttentionCase& test);

Checks attention_checks();

}  // namespace dunlin::suite
