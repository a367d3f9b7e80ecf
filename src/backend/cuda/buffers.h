#pragma once

#include <cstddef>
#include <stdexcept>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/products/products.h"
#include "backend/cuda/views.h"
#include "base/numbers.h"

// What the opaque handles are on a GPU. Their numbers live in the back end's arena.
namespace dunlin::cuda {

// Decode steps are padded by less than this many rows, and every tensor has room for that.
constexpr int kRowMultiple = 16;

constexpr size_t padded_rows(int rows) { return round_up(rows, kRowMultiple); }

// One of the two views is empty.
struct DeviceTensor final : Tensor {
  DeviceTensor(int rows, int cols, Precision precision, Arena& arena) {
    const int stride = round_up(cols, kStrideMultiple);
    if (precision == Precision::kOperand) {
      operands = {arena.zeros<uint16_t>(padded_rows(rows) * stride), cols, stride};
    } else {
      floats = {arena.zeros<float>(padded_rows(rows) * stride), cols, stride};
    }
  }

  FloatRows floats;
  OperandRows operands;
};

struct DeviceIndices final : Indices {
  DeviceIndices(int row_count, int cols, Arena& arena)
      : rows{arena.zeros<int>(padded_rows(row_count) * cols), cols, cols} {}

  IndexRows rows;
};

struct DeviceVector final : Vector {
  DeviceVector(int size, Arena& arena) : values(arena.allocate<float>(size)), count(size) {}

  float* values;
  int count;
};

struct DeviceTable final : Table {
  DeviceTable(const MatrixView& shape, Arena& arena)
      : code_bytes(shape.rows * code_bytes_per_row(shape.format, shape.cols)),
        scale_bytes(shape.rows * scale_bytes_per_row(shape.format, shape.cols)),
        codes(arena.allocate<uint8_t>(code_bytes)),
        scales(arena.allocate<uint8_t>(scale_bytes)),
        view{shape.format, shape.rows, shape.cols, codes, scales, shape.global_scale} {}

  size_t code_bytes, scale_bytes;
  uint8_t* codes;
  uint8_t* scales;
  MatrixView view;
};

// A handle that is no more than one of the products' own structures.
template <class Handle, class Content>
struct Holder final : Handle {
  explicit Holder(const Content& held) : content(held) {}

  static const Content& of(const Handle& handle) { return static_cast<const Holder&>(handle).content; }

  Content content;
};

using DeviceMatrix = Holder<Matrix, PackedMatrix>;
using DeviceGate = Holder<Vector, PackedMatrix>;
using DeviceDirectory = Holder<Directory, MlpDirectory>;

inline const DeviceTensor& on_device(const Tensor& tensor) { return static_cast<const DeviceTensor&>(tensor); }
inline const DeviceVector& on_device(const Vector& vector) { return static_cast<const DeviceVector&>(vector); }
inline IndexRows integers(const Indices& indices) { return static_cast<const DeviceIndices&>(indices).rows; }

inline FloatRows floats(const Tensor& tensor) {
  if (on_device(tensor).operands.data != nullptr) throw std::logic_error("this tensor must be made as float32");
  return on_device(tensor).floats;
}

inline OperandRows operands(const Tensor& tensor) {
  if (on_device(tensor).floats.data != nullptr) throw std::logic_error("this tensor must be made as an operand");
  return on_device(tensor).operands;
}

}  // namespace dunlin::cuda
