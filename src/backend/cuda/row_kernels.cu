#include "backend/cuda/hardware/copies.cuh"
#include "backend/cuda/row_kernels.h"
#include "backend/cuda/warp.cuh"
#include "base/error.h"

// A "quad" is four neighbouring columns.
namespace dunlin::cuda {
namespace {

constexpr int kThreads = 256;

// For a thread to each quad, with the rows along x.
LaunchShape thread_per_quad(int rows, int cols) { return {{rows, divide_up(cols, 4 * kThreads)}, kThreads}; }
DUNLIN_DEVICE int own_column() { return 4 * (block_index().y * kThreads + thread_index()); }

DUNLIN_DEVICE float4& quad_at(float* place) { return *reinterpret_cast<float4*>(place); }

struct EmbedArguments {
  const RowPlace* places;
  StepTokens tokens;
  MatrixView table;
  FloatRows out;
};

// `first` counts weights from the table's start.
DUNLIN_DEVICE float4 decode_quad(const MatrixView& table, size_t first) {
  if (table.format == WeightFormat::kBf16) {
    const uint2 pairs = *reinterpret_cast<const uint2*>(table.codes + 2 * first);
    return {bf16_to_float(pairs.x), bf16_to_float(pairs.x >> 16), bf16_to_float(pairs.y), bf16_to_float(pairs.y >> 16)};
  }
  if (table.format == WeightFormat::kMxfp8) {
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(table.codes + first);
    const float scale = e8m0_to_float(table.scales[first / 32]);
    const auto weight = [&](int i) { return e4m3_to_float(codes >> 8 * i) * scale; };
    return {weight(0), weight(1), weight(2), weight(3)};
  }
  const uint32_t codes = *reinterpret_cast<const uint16_t*>(table.codes + first / 2);
  const float scale = e4m3_to_float(table.scales[first / 16]);
  const auto weight = [&](int i) {
    // The bits of an E2M1 number, placed in an E4M3 one, give 1/64 of its value.
    const uint32_t nibble = codes >> 4 * i;
    return e4m3_to_float((nibble & 8) << 4 | (nibble & 7) << 2) * 64 * scale * table.global_scale;
  };
  return {weight(0), weight(1), weight(2), weight(3)};
}

DUNLIN_KERNEL(kThreads, 1) embed_rows(const EmbedArguments arguments) {
  let_next_kernel_start();
  const int row = block_index().x;
  const int col = own_column();
  const int slot = arguments.places[row].slot;
  TokenId token = arguments.tokens.by_row[row];
  wait_for_earlier_kernels();
  if (col >= arguments.table.cols) return;
  if (token == kSampledToken) token = arguments.tokens.last_sampled[slot];
  quad_at(arguments.out.row(row) + col) = decode_quad(arguments.table, size_t{1} * token * arguments.table.cols + col);
}

// One block takes a row of 6,144 with the residual and three planes in flight, in half of the registers.
constexpr int kNormThreads = 512;
constexpr int kNormBlocks = 2;  // on a multiprocessor
constexpr int kNormQuads = 3;
constexpr int kNormPlanes = 3;
constexpr int kNormScratchBytes = 2 * kWarpSize * sizeof(float);

// Adds the planes to some of a thread's quads of the residual, and copies them to `kept`. Returns their sum of squares.
DUNLIN_DEVICE float add_to_residual(const AddNorm& norm, int row, int first_col, float* kept) {
  const int step = 4 * block_threads();
  const int cols = norm.residual.cols;
  const auto column = [&](int quad) { return first_col + quad * step; };
  float* residual = norm.residual.row(row);
  float4 sums[kNormQuads];
  DUNLIN_UNROLL
  for (int i = 0; i < kNormQuads; ++i) {
    sums[i] = column(i) < cols ? quad_at(residual + column(i)) : float4{0, 0, 0, 0};
  }
  DUNLIN_NO_UNROLL
  for (int first = 0; first < norm.delta.planes; first += kNormPlanes) {
    float* place = norm.delta.first.row(row) + first * norm.delta.plane_stride;
    float4 terms[kNormPlanes][kNormQuads];
    DUNLIN_UNROLL
    for (int plane = 0; plane < kNormPlanes; ++plane, place += norm.delta.plane_stride) {
      DUNLIN_UNROLL
      for (int i = 0; i < kNormQuads; ++i) {
        const bool present = first + plane < norm.delta.planes && column(i) < cols;
        terms[plane][i] = present ? quad_at(place + column(i)) : float4{0, 0, 0, 0};
      }
    }
    DUNLIN_UNROLL
    for (const auto& plane : terms) {
      DUNLIN_UNROLL
      for (int i = 0; i < kNormQuads; ++i) {
        sums[i] = {sums[i].x + plane[i].x, sums[i].y + plane[i].y, sums[i].z + plane[i].z, sums[i].w + plane[i].w};
      }
    }
  }
  float squares = 0;
  DUNLIN_UNROLL
  for (int i = 0; i < kNormQuads; ++i) {
    const int col = column(i);
    if (col >= cols) break;
    if (norm.delta.planes > 0) quad_at(residual + col) = sums[i];
    quad_at(kept + col) = sums[i];
    squares += sums[i].x * sums[i].x + sums[i].y * sums[i].y + sums[i].z * sums[i].z + sums[i].w * sums[i].w;
  }
  return squares;
}

// Of the weights and sums in shared memory, a thread touches only its own columns.
DUNLIN_KERNEL(kNormThreads, kNormBlocks) add_and_norm(const AddNorm norm) {
  let_next_kernel_start();
  const int cols = norm.residual.cols;
  const int first_col = 4 * thread_index();
  const int step = 4 * block_threads();
  float* weights = shared_memory<float>();
  float* sums = weights + cols;
  for (int col = first_col; col < cols; col += step) copy_async(weights + col, norm.weight + col);
  commit_copies();
  wait_for_earlier_kernels();

  for (int row = block_index().x, turn = 0; row < norm.rows; row += grid_size().x, turn ^= kWarpSize) {
    float squares = 0;
    for (int col = first_col; col < cols; col += kNormQuads * step) squares += add_to_residual(norm, row, col, sums);
    squares = sum_over_lanes(squares);
    float* warp_squares = sums + cols + turn;  // two take turns, so that a row needs one barrier
    if (lane_index() == 0) warp_squares[thread_index() / kWarpSize] = squares;
    wait_for_copies<0>();
    sync_block();
    squares = sum_over_lanes(lane_index() < block_threads() / kWarpSize ? warp_squares[lane_index()] : 0);
    const float scale = inverse_sqrt(squares / static_cast<float>(cols) + norm.epsilon);
    for (int col = first_col; col < cols; col += step) {
      const float4 sum = quad_at(sums + col);
      const float4 weight = quad_at(weights + col);
      const float4 out{sum.x * scale * weight.x, sum.y * scale * weight.y, sum.z * scale * weight.z,
                       sum.w * scale * weight.w};
      if (norm.operands.data != nullptr) {
        *reinterpret_cast<uint2*>(norm.operands.row(row) + col) = {bf16_pair(out.x, out.y), bf16_pair(out.z, out.w)};
      } else {
        quad_at(norm.floats.row(row) + col) = out;
      }
    }
  }
}

struct PlaneArguments {
  Summands summands;
  FloatRows out;
};

DUNLIN_KERNEL(kThreads, 1) add_up_planes(const PlaneArguments arguments) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = block_index().x;
  const int col = own_column();
  if (col < arguments.out.cols) quad_at(arguments.out.row(row) + col) = sum_planes(arguments.summands, row, col);
}

struct MoveArguments {
  RowMoves moves;
  Rows<uint4> tensor;
};

// A thread takes one column through all the rows, in order, so none is overwritten before it has been read.
DUNLIN_KERNEL(kThreads, 1) move_columns(const MoveArguments arguments) {
  constexpr int kTogether = 8;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const auto [moves, tensor] = arguments;
  const int col = block_index().x * kThreads + thread_index();
  if (col >= tensor.cols) return;
  for (int first = moves.first; first < moves.end; first += kTogether) {
    uint4 values[kTogether];
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i) values[i] = tensor.row(moves.sources[std::min(first + i, moves.end - 1)])[col];
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      if (first + i < moves.end) tensor.row(first + i)[col] = values[i];
    }
  }
}

}  // namespace

void embed(Stream& stream, const StepView& step, StepTokens tokens, const MatrixView& table, FloatRows out) {
  launch(stream, embed_rows, thread_per_quad(step.rows, table.cols), EmbedArguments{step.places, tokens, table, out});
}

void add_norm(Stream& stream, const Chip& chip, const AddNorm& operation) {
  constexpr int kColumnBytes = 2 * sizeof(float);
  const int cols = operation.residual.cols;
  const int widest = (chip.shared_bytes_per_block - kNormScratchBytes) / kColumnBytes;
  if (cols > widest || cols % 4 != 0) {
    fail("a hidden size of {} cannot run on {}: it must be a multiple of 4, and at most {}", cols, chip.name, widest);
  }
  const int threads = std::min(kNormThreads, round_up(divide_up(cols, 4 * kNormQuads), kWarpSize));
  const int resident = chip.multiprocessors * kNormBlocks * (kNormThreads / threads);
  launch(stream, add_and_norm, {{std::min(operation.rows, resident)}, threads, cols * kColumnBytes + kNormScratchBytes},
         operation);
}

void add_planes(Stream& stream, int rows, const Summands& summands, FloatRows out) {
  launch(stream, add_up_planes, thread_per_quad(rows, out.cols), PlaneArguments{summands, out});
}

void move_rows(Stream& stream, const RowMoves& moves, void* data, size_t row_bytes) {
  if (moves.first == moves.end) return;
  const auto words = static_cast<int>(row_bytes / sizeof(uint4));
  launch(stream, move_columns, {{divide_up(words, kThreads)}, kThreads},
         MoveArguments{moves, {static_cast<uint4*>(data), words, words}});
}

}  // namespace dunlin::cuda
