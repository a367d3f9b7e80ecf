#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/device_limits.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/views.h"

// What the program sees of the CUDA module, which it loads at run time. Failures throw an Error.
namespace dunlin::cuda {

struct BackendOptions {
  FastPaths paths;
  int largest_graph = 0;  // decode steps of up to this many sequences replay as graphs
  int loading_threads = 1;
  // All device memory comes from one allocation of this size. With 0, each object is an allocation of its own.
  uint64_t reserved_bytes = 0;
  // For checks. Work is dealt to at most this many, so that small inputs make blocks take many turns, as real ones do.
  int multiprocessors = std::numeric_limits<int>::max();
};

class DeviceBackend : public Backend {
 public:
  // The sum of what Module says of the back end and of each object made so far.
  virtual uint64_t used_bytes() const = 0;

  // The device's time for what `work` queues, including any wait for the host.
  virtual float milliseconds(const std::function<void()>& work) = 0;
  // Captures operations of the current step as a graph, and runs it once. Returns the mean time of further replays.
  virtual float replayed_milliseconds(const std::function<void()>& operations, int replays) = 0;
};

class Module {
 public:
  // These two, and the sizes below, need neither a GPU nor a driver.
  virtual std::vector<int> architectures() const = 0;  // as in Chip::architecture
  virtual int driver_version() const = 0;              // 13000 for CUDA 13.0; 0 without a driver

  virtual std::vector<Chip> devices() const = 0;
  virtual uint64_t free_bytes(int device) const = 0;
  virtual DeviceLimits measure_limits(int device) const = 0;
  virtual std::unique_ptr<DeviceBackend> make_backend(int device, const BackendPlan& plan,
                                                      const BackendOptions& options) const = 0;

  // Exact sizes on the device. The first has the state, the scratch and the pages, and refuses what make_backend would.
  // Each page adds exactly CacheLayout::page_bytes().
  virtual uint64_t backend_bytes(const Chip& chip, const BackendPlan& plan, const BackendOptions& options) const = 0;
  virtual uint64_t matrix_bytes(WeightFormat format, int rows, int cols) const = 0;  // of one part
  virtual uint64_t table_bytes(WeightFormat format, int rows, int cols) const = 0;
  virtual uint64_t vector_bytes(int count) const = 0;
  virtual uint64_t tensor_bytes(int rows, int cols, Precision precision) const = 0;
  virtual uint64_t indices_bytes(int rows, int cols) const = 0;
  virtual uint64_t router_gate_bytes(int experts, int cols) const = 0;
  virtual uint64_t directory_bytes(int routed_experts) const = 0;

 protected:
  ~Module() = default;
};

// Raise the first term with each change to a virtual function here or in Backend. The sizes notice most other changes.
constexpr uint64_t kModuleVersion = 3'000'000 + sizeof(BackendPlan) + sizeof(BackendOptions) + sizeof(Chip) +
                                    sizeof(SlotStart) + sizeof(Step) + sizeof(RowMask) + sizeof(RowOutput) +
                                    sizeof(MlpLayer);

constexpr const char* kEntryPoint = "dunlin_cuda_module";

}  // namespace dunlin::cuda

// Null unless `version` is the module's own kModuleVersion. What it makes must not outlive the loaded module.
extern "C" [[gnu::visibility("default")]] const dunlin::cuda::Module* dunlin_cuda_module(uint64_t version);
