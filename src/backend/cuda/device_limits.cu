#include <algorithm>
#include <functional>

#include "backend/cuda/arena.h"
#include "backend/cuda/device_limits.h"
#include "backend/cuda/hardware/copies.cuh"
#include "backend/cuda/library/matmul_library.h"
#include "base/error.h"
#include "base/numbers.h"

namespace dunlin::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 8;
constexpr size_t kBlockBytes = sizeof(uint4) * kThreads * kLoadsInFlight;

struct Probe {
  uint4* data;
  uint32_t* trap;
};

DUNLIN_DEVICE size_t piece_index(int load) {
  return (size_t{1} * block_index().x * kLoadsInFlight + load) * kThreads + thread_index();
}

// BF16 numbers of either sign from 1/8 to 2. A chip draws less power on regular data, and then runs faster.
DUNLIN_KERNEL(kThreads, 1) fill_kernel(const Probe probe) {
  wait_for_earlier_kernels();
  for (int load = 0; load < kLoadsInFlight; ++load) {
    const size_t index = piece_index(load);
    const auto word = [&](int seed) {
      return (static_cast<uint32_t>(random_bits(seed, index)) & 0x81FF81FF) | 0x3E003E00;
    };
    probe.data[index] = {word(1), word(2), word(3), word(4)};
  }
}

// The trap is never written, since the data has no word of all ones; but the compiler must keep every load.
DUNLIN_KERNEL(kThreads, 4) read_kernel(const Probe probe) {
  let_next_kernel_start();
  uint4 pieces[kLoadsInFlight];
  DUNLIN_UNROLL
  for (int load = 0; load < kLoadsInFlight; ++load) pieces[load] = load_once(probe.data + piece_index(load));
  uint32_t common = ~0U;
  DUNLIN_UNROLL
  for (const uint4& piece : pieces) common &= piece.x & piece.y & piece.z & piece.w;
  wait_for_earlier_kernels();
  if (common == ~0U) *probe.trap = 1;
}

// The best of a few tries, of which the first also loads the code and wakes the clocks.
double seconds_for(Stream& stream, const std::function<void()>& work) {
  constexpr int kTries = 3;
  constexpr int kRepeats = 5;
  float least = std::numeric_limits<float>::max();
  for (int attempt = 0; attempt < kTries; ++attempt) {
    Event start;
    Event end;
    work();
    stream.mark(start);
    for (int repeat = 0; repeat < kRepeats; ++repeat) work();
    stream.mark(end);
    end.wait();
    least = std::min(least, end.milliseconds_since(start));
  }
  return least / 1e3 / kRepeats;
}

}  // namespace

DeviceLimits measure_limits(const Chip& chip) {
  // In proportion to the chip: on an H100, 2.2 GB and a product of 8,192 cubed.
  const int blocks = 512 * chip.multiprocessors;
  const size_t size = std::min(8192, 128 * chip.multiprocessors);
  Arena arena;
  Stream stream;
  const Probe probe{arena.allocate<uint4>(blocks * kBlockBytes / sizeof(uint4)), arena.allocate<uint32_t>(1)};
  launch(stream, fill_kernel, {{blocks}, kThreads}, probe);
  stream.separate();

  DeviceLimits limits;
  limits.read_bytes_per_second = static_cast<double>(blocks * kBlockBytes) /
                                 seconds_for(stream, [&] { launch(stream, read_kernel, {{blocks}, kThreads}, probe); });
  try {
    const MatmulLibrary library = open_matmul_library(static_cast<int>(size), arena);
    auto* const a = reinterpret_cast<uint16_t*>(probe.data);
    const double seconds =
        seconds_for(stream, [&] { library.multiply(stream, a, a + size * size, a + 2 * size * size); });
    limits.matmul_flops_per_second = static_cast<double>(2 * size * size * size) / seconds;
    limits.matmul_source = library.name;
  } catch (const Error& error) {
    limits.matmul_source = error.what();
  }
  return limits;
}

}  // namespace dunlin::cuda
