#pragma once

#include "backend/cpu/tile_layout.h"
#include "backend/host/rotation.h"
#include "backend/host/sampler.h"
#include "base/layer_math.h"

namespace dunlin::cpu {

// Up to kBlockDepth inputs of one tile.
struct Block {
  Encoding encoding;
  int depth;
  const uint8_t* codes;
  const uint8_t* scales;
  const uint8_t* upcoming;  // as many bytes as `codes`, to fetch from memory meanwhile
};

// The softmax of one query so far. Scores are in powers of two.
struct RunningSoftmax {
  float maximum;
  float sum;
};

// The inner loops, for one instruction set. Counts are multiples of the tile's width, or of kDepthMultiple, unless
// stated.
struct Kernels {
  const char* name;
  TileLayout tile;

  // out[row * stride + output] = (or +=) operands[row] . block[output]
  void (*multiply)(const Block& block, const uint8_t* operands, int rows, float* out, size_t stride, bool accumulate);
  void (*to_operands)(const float* in, int count, float scale, uint8_t* operands);
  // One tile of the gated activation, as operands.
  void (*activate)(const float* gate, float gate_scale, const float* up, float up_scale,
                   const GatedActivation& activation, uint8_t* operands);
  // out = (or +=) in * scale
  void (*scale_into)(const float* in, int count, float scale, float* out, bool accumulate);
  void (*normalise)(const float* in, const float* weight, int count, float epsilon, float* out);
  void (*rotate)(float* head, const host::Rotation& rotation);
  // Folds the first `visible` of a page's scores into `state`, rescales `output` to match, and writes the page's
  // weights as operands. Overwrites the scores.
  void (*softmax_page)(float* scores, int visible, RunningSoftmax& state, float* output, int dim, uint8_t* weights);
  // out[i * 4 + j] = a[i] . b[j], in float32
  void (*dot_4x4)(const float* const* a, const float* const* b, int count, float* out);
  host::LogitMath logit_math;  // for any count
};

// For the best instruction set that this machine has.
const Kernels& best_kernels();

}  // namespace dunlin::cpu
