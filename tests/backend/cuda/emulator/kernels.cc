#include "backend/cuda/emulator/kernels.h"

#include <csignal>
#include <cstdio>
#include <numeric>

#include "backend/cuda/emulator/machine.h"
#include "base/error.h"
#include "base/numbers.h"

namespace dunlin::cuda::emulator {
namespace {

constexpr size_t kKernelsAtOnce = 3;
constexpr size_t kMaxArgumentBytes = 32764;
constexpr int kMaxGridHeight = 65535;

// Visits a grid in rising order, falling order or strides.
class BlockOrder {
 public:
  BlockOrder(Grid grid, uint64_t seed) : grid_(grid), count_(uint64_t{1} * grid.x * grid.y * grid.z) {
    const uint64_t kind = random_bits(seed, 0) % 3;
    first_ = kind == 0 ? 0 : kind == 1 ? count_ - 1 : random_bits(seed, 1) % count_;
    stride_ = kind == 0 ? 1 : kind == 1 ? count_ - 1 : random_bits(seed, 2) % count_;
    while (std::gcd(stride_, count_) != 1) ++stride_;
  }

  uint64_t count() const { return count_; }

  Grid operator[](uint64_t turn) const {
    const uint64_t index = (first_ + turn * stride_) % count_;
    return {static_cast<int>(index % grid_.x), static_cast<int>(index / grid_.x % grid_.y),
            static_cast<int>(index / grid_.x / grid_.y)};
  }

 private:
  Grid grid_;
  uint64_t count_, first_, stride_;
};

// ASan makes its own report.
void name_kernels_that_crash() {
#ifndef __SANITIZE_ADDRESS__
  struct sigaction action{};
  action.sa_flags = SA_RESETHAND;
  action.sa_handler = [](int signal) {
    if (Block::any_running()) {
      fmt::print(stderr, "Signal {} in {}, thread {}\n", signal, Block::current().describe(), running.thread);
    }
    std::raise(signal);
  };
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(signal, &action, nullptr);
#endif
}

struct Blocks {
  Blocks() { name_kernels_that_crash(); }

  Block& first_of(size_t kernel) { return first[kernel % kKernelsAtOnce]; }

  std::array<Block, kKernelsAtOnce> first;
  Block later;
};

}  // namespace

void check_launch(const Launch& launch) {
  const auto refuse = [&](const std::string& reason) {
    fail("CUDA failed while launching a kernel: {} (at {})", reason, describe(launch.kernel.launched_at));
  };
  const auto& [grid, threads, shared_bytes] = launch.shape;
  const Chip chip = machine().chip();
  if (chip.architecture < 80) refuse("no kernel image is available for execution on the device");
  if (std::min({grid.x, grid.y, grid.z}) < 1 || std::max(grid.y, grid.z) > kMaxGridHeight) {
    refuse(fmt::format("a grid of ({}, {}, {}) blocks", grid.x, grid.y, grid.z));
  }
  if (threads < 1 || threads > kMaxThreads) refuse(fmt::format("a block of {} threads", threads));
  if (shared_bytes < 0 || shared_bytes > chip.shared_bytes_per_block) {
    refuse(fmt::format("{} bytes of shared memory, where sm_{} has {}", shared_bytes, chip.architecture,
                       chip.shared_bytes_per_block));
  }
  if (launch.arguments.size() > kMaxArgumentBytes)
    refuse(fmt::format("{} bytes of arguments", launch.arguments.size()));
}

void run_kernels(std::span<const Launch* const> launches, uint64_t seed) {
  static Blocks& blocks = *new Blocks;  // streams may end after static objects
  const auto order_of = [&](size_t kernel) {
    return BlockOrder(launches[kernel]->shape.blocks, random_bits(seed, kernel));
  };
  const auto start = [&](Block& block, size_t kernel, uint64_t turn) {
    block.start(*launches[kernel], order_of(kernel)[turn], random_bits(random_bits(~seed, kernel), turn));
  };
  size_t started = 0;
  for (size_t kernel = 0; kernel < launches.size(); ++kernel) {
    if (started == kernel) start(blocks.first_of(started++), kernel, 0);
    const auto may_start = [&](size_t next) {
      for (size_t ahead = kernel + 1; ahead < next; ++ahead) {
        if (!blocks.first_of(ahead).lets_next_start()) return false;
      }
      return launches[next]->may_start_early;
    };
    for (; started < std::min(launches.size(), kernel + kKernelsAtOnce) && may_start(started); ++started) {
      start(blocks.first_of(started), started, 0);
      // Stopping every thread there hides a missing barrier, and stopping one hides the others' early reads.
      blocks.first_of(started).run_early(random_bits(seed + 1, started) % 2 == 0);
    }
    blocks.first_of(kernel).run_to_atomic();
    for (uint64_t turn = 1, count = order_of(kernel).count(); turn < count; ++turn) {
      start(blocks.later, kernel, turn);
      blocks.later.finish();
    }
    blocks.first_of(kernel).finish();
  }
}

}  // namespace dunlin::cuda::emulator

#ifndef __SANITIZE_ADDRESS__
// Kernels are compiled with -fsanitize=alignment, which calls this. The host would forgive what a GPU does not.
struct AccessSource {
  const char* file;
  uint32_t line;
};

// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" void __ubsan_handle_type_mismatch_v1(const AccessSource* source, const void* place) {
  using dunlin::cuda::emulator::Block;
  if (!Block::any_running()) return;
  Block::current().fault({}, "misaligned access to {} at {}:{}", place, source->file, source->line);
}
#endif
