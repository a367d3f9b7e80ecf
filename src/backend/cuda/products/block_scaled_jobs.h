#pragma once

#include "backend/cuda/library/block_scaled_gemm.h"
#include "backend/cuda/products/packed_matrix.h"
#include "base/layer_math.h"

// The kernels that run before and after the library's product.
namespace dunlin::cuda {

// A row on its way through one MLP.
struct Token {
  int row = 0;
  int expert = 0;
  int scale_row = 0;
};

// The visits to routed experts, if `sorted` is set. Otherwise each row, through `only`.
struct Tokens {
  int count = 0;
  PackedMlp only;
  const PackedMlp* experts = nullptr;
  const Token* sorted = nullptr;

  constexpr Token at(int index) const { return sorted != nullptr ? sorted[index] : Token{index, 0, index}; }
  constexpr PackedMlp mlp(const Token& token) const { return sorted != nullptr ? experts[token.expert] : only; }
};

struct GroupingJob {
  int rows = 0;  // none of them padding
  IndexRows chosen;
  int experts = 0;
  Token* sorted = nullptr;
  TokenSpan* spans = nullptr;  // by expert
  int* places = nullptr;       // the token of each entry of `chosen`
};

void group_tokens(Stream& stream, const GroupingJob& job);

// Some rows of a stack of parts, in which each part starts a panel. The parts are the gate and up, or the down, of each
// of `experts` if that is set. MXFP8 comes out whole, and NVFP4 without its global scale.
struct RewriteJob {
  std::array<PackedPart, kMaxParts> parts{};
  const PackedMlp* experts = nullptr;
  bool down = false;
  int cols = 0;
  int first_row = 0;
  GroupedProduct product;  // whose weights are written, except for groups without tokens
};

void rewrite_weights(Stream& stream, const RewriteJob& job);

struct QuantiseJob {
  Tokens tokens;
  // The values are those of `in`; or, if `sums` is set, the activation of gate's and up's sums from `in`.
  OperandRows in;
  FloatRows sums;
  const float* sum_factors = nullptr;
  GatedActivation activation;

  ScaledRows out;
  float* factors = nullptr;  // what each token's sums must be multiplied by
};

void quantise_tokens(Stream& stream, const QuantiseJob& job);

// Applies what the sums of the MLPs' down matrices lack, and adds up each row's. `sums` may be `out`.
struct CombineJob {
  int rows = 0;
  Tokens tokens;
  const int* places = nullptr;
  FloatRows weights;  // of the routed experts
  FloatRows sums;
  const float* factors = nullptr;
  int depth = 0;
  bool adds_to_out = false;
  FloatRows out;
};

void combine_tokens(Stream& stream, const CombineJob& job);

}  // namespace dunlin::cuda
