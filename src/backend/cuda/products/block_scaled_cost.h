#pragma once

#include "backend/cuda/runtime.h"
#include "base/matrix.h"

namespace dunlin::cuda {

// Tokens, spread over `groups` matrices of one shape.
struct ProductSize {
  WeightFormat format = WeightFormat::kMxfp8;
  int tokens = 0;
  int groups = 1;
  int outputs = 0;
  int depth = 0;
  int batches = 1;      // in which the weights are rewritten
  bool staged = false;  // its sums take a trip through memory that the portable kernel's do not
};

// How many cycles sooner the library ends than the portable kernel, rewriting and quantising included. It is negative
// for few tokens. An estimate from the chips' data sheets.
double cycles_saved_by_library(const Chip& chip, const ProductSize& size);

}  // namespace dunlin::cuda
