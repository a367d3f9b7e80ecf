#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

// All that the back end asks of the CUDA runtime. Tests link an emulator in its place. Failures throw an Error.
namespace dunlin::cuda {

struct Chip {
  std::string name;
  int architecture = 0;  // 90 for sm_90
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_multiprocessor = 0;  // each resident block takes 1,024 more than it asks for
  uint64_t l2_bytes = 0;
  uint64_t total_bytes = 0;
};

// The chips that the kernels were compiled for.
std::vector<int> compiled_architectures();
int driver_version();  // 13000 for CUDA 13.0; 0 without a driver
int count_devices();
Chip describe_device(int device);
// Everything below acts on the device that the calling thread chose last.
void use_device(int device);
uint64_t free_device_bytes();

// Aligned to 256 bytes, and not cleared.
std::shared_ptr<void> allocate_on_device(size_t bytes);
// Host memory that copies can use in the background, and that kernels can read and write.
std::shared_ptr<void> allocate_pinned(size_t bytes);

struct Grid {
  int x = 1, y = 1, z = 1;
};

struct LaunchShape {
  Grid blocks;
  int threads = 0;
  int shared_bytes = 0;
};

// A point in a stream.
struct Event {
  Event();
  void wait() const;
  float milliseconds_since(const Event& earlier) const;

  std::shared_ptr<void> handle;
};

struct Graph {
  std::shared_ptr<void> handle;
};

// A queue of work. A kernel that directly follows another may start early: see wait_for_earlier_kernels().
class Stream {
 public:
  Stream();

  // Between any two of device, pinned and ordinary memory. With ordinary memory it returns when that is free to use.
  void copy(void* to, const void* from, size_t bytes);
  void fill(void* to, uint8_t byte, size_t bytes);
  void launch(const void* kernel, const LaunchShape& shape, const void* arguments);
  // The next kernel does not start early, so it and all later ones may read at once what was written before.
  void separate();
  void mark(Event& event);
  void wait();

  // Records what `work` queues here, and runs none of it.
  Graph capture(const std::function<void()>& work);
  void replay(const Graph& graph);

  // For libraries. Their work counts as a separation.
  void* handle();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace dunlin::cuda
