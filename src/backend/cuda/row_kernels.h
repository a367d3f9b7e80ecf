#pragma once

#include "backend/cuda/runtime.h"
#include "backend/cuda/step_state.h"
#include "backend/cuda/views.h"
#include "base/matrix.h"

// The operations that treat each row of a step by itself.
namespace dunlin::cuda {

// Padding becomes token 0.
void embed(Stream& stream, const StepView& step, StepTokens tokens, const MatrixView& table, FloatRows out);

struct AddNorm {
  int rows = 0;
  FloatRows residual;
  Summands delta{.planes = 0};
  const float* weight = nullptr;
  float epsilon = 0;
  // One of these is empty.
  FloatRows floats;
  OperandRows operands;
};

void add_norm(Stream& stream, const Chip& chip, const AddNorm& operation);

void add_planes(Stream& stream, int rows, const Summands& summands, FloatRows out);

// Of a tensor of any type, in place.
void move_rows(Stream& stream, const RowMoves& moves, void* data, size_t row_bytes);

}  // namespace dunlin::cuda
