#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"

// What the opaque handles are on the host. Their numbers live in the back end's arena.
namespace dunlin::host {

template <class T, class Handle>
struct Grid final : Handle {
  Grid(T* start, int width, size_t row_stride) : data(start), cols(width), stride(row_stride) {}

  T* row(size_t index) const { return data + index * stride; }
  std::span<T> span(size_t index) const { return {row(index), static_cast<size_t>(cols)}; }

  T* data;
  int cols;
  size_t stride;
};

using Floats = Grid<float, Tensor>;
using Integers = Grid<int, Indices>;

struct Parameters final : Vector {
  std::vector<float> values;
};

struct RowTable final : Table {
  MatrixView view;
};

inline const Floats& floats(const Tensor& tensor) { return static_cast<const Floats&>(tensor); }
inline const Integers& integers(const Indices& indices) { return static_cast<const Integers&>(indices); }
inline std::span<const float> parameters(const Vector& vector) { return static_cast<const Parameters&>(vector).values; }

}  // namespace dunlin::host
