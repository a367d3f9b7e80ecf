#include "backend/cuda/runtime.h"

#include <cuda_runtime_api.h>

#include <unordered_map>
#include <utility>

#include "base/error.h"

namespace dunlin::cuda {
namespace {

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later call would report it again
  fail("CUDA failed while {}: {} ({})", doing, cudaGetErrorString(status), cudaGetErrorName(status));
}

template <class Handle>
Handle as(const std::shared_ptr<void>& handle) {
  return static_cast<Handle>(handle.get());
}

}  // namespace

std::vector<int> compiled_architectures() { return {DUNLIN_CUDA_ARCHITECTURES}; }

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "asking for the driver's version");
  return version;
}

int count_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for GPUs");
  return count;
}

Chip describe_device(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "describing a GPU");
  return {.name = properties.name,
          .architecture = 10 * properties.major + properties.minor,
          .multiprocessors = properties.multiProcessorCount,
          .shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
          .shared_bytes_per_multiprocessor = static_cast<int>(properties.sharedMemPerMultiprocessor),
          .l2_bytes = static_cast<uint64_t>(properties.l2CacheSize),
          .total_bytes = properties.totalGlobalMem};
}

void use_device(int device) { check(cudaSetDevice(device), "opening a GPU"); }

uint64_t free_device_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  return free;
}

std::shared_ptr<void> allocate_on_device(size_t bytes) {
  void* place = nullptr;
  check(cudaMalloc(&place, bytes), fmt::format("allocating {} bytes of GPU memory", bytes));
  return {place, cudaFree};
}

std::shared_ptr<void> allocate_pinned(size_t bytes) {
  void* place = nullptr;
  check(cudaMallocHost(&place, bytes), fmt::format("pinning {} bytes of host memory", bytes));
  return {place, cudaFreeHost};
}

Event::Event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  handle = {event, cudaEventDestroy};
}

void Event::wait() const { check(cudaEventSynchronize(as<cudaEvent_t>(handle)), "running kernels"); }

float Event::milliseconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, as<cudaEvent_t>(earlier.handle), as<cudaEvent_t>(handle)), "timing");
  return milliseconds;
}

struct Stream::State {
  ~State() { cudaStreamDestroy(stream); }

  cudaStream_t stream = nullptr;
  int most_shared_bytes = 0;
  bool can_overlap = false;
  bool after_kernel = false;
  std::unordered_map<const void*, bool> prepared;
};

Stream::Stream() : state_(std::make_shared<State>()) {
  int device = 0;
  int major = 0;
  check(cudaGetDevice(&device), "creating a stream");
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "creating a stream");
  check(cudaDeviceGetAttribute(&state_->most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "creating a stream");
  check(cudaStreamCreateWithFlags(&state_->stream, cudaStreamNonBlocking), "creating a stream");
  state_->can_overlap = major >= 9;
}

void Stream::copy(void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(handle())), "copying");
}

void Stream::fill(void* to, uint8_t byte, size_t bytes) {
  check(cudaMemsetAsync(to, byte, bytes, static_cast<cudaStream_t>(handle())), "filling memory");
}

void Stream::launch(const void* kernel, const LaunchShape& shape, const void* arguments) {
  if (!std::exchange(state_->prepared[kernel], true)) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, state_->most_shared_bytes),
          "loading a kernel");
    // Kernels can share a multiprocessor only if they split its L1 cache alike.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "loading a kernel");
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks.x, shape.blocks.y, shape.blocks.z),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = state_->stream,
                                  .attrs = &early,
                                  .numAttrs = state_->can_overlap && state_->after_kernel ? 1U : 0U};
  void* argument = const_cast<void*>(arguments);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
  state_->after_kernel = true;
}

void Stream::separate() { state_->after_kernel = false; }

void Stream::mark(Event& event) {
  check(cudaEventRecord(as<cudaEvent_t>(event.handle), static_cast<cudaStream_t>(handle())), "recording an event");
}

void Stream::wait() { check(cudaStreamSynchronize(static_cast<cudaStream_t>(handle())), "running kernels"); }

Graph Stream::capture(const std::function<void()>& work) {
  check(cudaStreamBeginCapture(static_cast<cudaStream_t>(handle()), cudaStreamCaptureModeThreadLocal),
        "capturing a graph");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(state_->stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(static_cast<cudaStream_t>(handle()), &graph), "capturing a graph");
  const std::shared_ptr<void> captured(graph, cudaGraphDestroy);
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph), "instantiating a graph");
  Graph result{{ready, cudaGraphExecDestroy}};
  check(cudaGraphUpload(ready, state_->stream), "uploading a graph");
  return result;
}

void Stream::replay(const Graph& graph) {
  check(cudaGraphLaunch(as<cudaGraphExec_t>(graph.handle), static_cast<cudaStream_t>(handle())), "replaying a graph");
}

void* Stream::handle() {
  separate();
  return state_->stream;
}

}  // namespace dunlin::cuda
