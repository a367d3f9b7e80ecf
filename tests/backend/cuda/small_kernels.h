#pragma once

#include <gmock/gmock.h>

#include <span>

#include "backend/cuda/emulator/machine.h"
#include "backend/cuda/hardware/arithmetic.cuh"
#include "backend/cuda/hardware/wgmma.cuh"
#include "base/error.h"

namespace dunlin::cuda {

// Runs lambdas as kernels on the emulator.
class SmallKernels : public testing::Test {
 protected:
  SmallKernels() { emulator::emulate({}); }

  // Pinned, so that the test can reach it too.
  template <class T>
  std::span<T> global(size_t count) {
    return {static_cast<T*>(memory_.emplace_back(allocate_pinned(count * sizeof(T))).get()), count};
  }

  template <class Body>
  static void queue(Stream& stream, const LaunchShape& shape, const Body& body) {
    launch(stream, +[](Body copy) { copy(); }, shape, body);
  }

  template <class Body>
  static void run(const LaunchShape& shape, const Body& body) {
    Stream stream;
    queue(stream, shape, [body] {
      wait_for_earlier_kernels();
      body();
    });
    stream.wait();
  }

  template <class Work>
  static std::string failure_of(const Work& work) {
    try {
      work();
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  template <class Body>
  static std::string failure_of(const LaunchShape& shape, const Body& body) {
    return failure_of([&] { run(shape, body); });
  }

 private:
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace dunlin::cuda
