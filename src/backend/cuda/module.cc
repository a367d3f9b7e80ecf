#include "backend/cuda/module.h"

#include "backend/cuda/buffers.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/products/weight_loader.h"

namespace dunlin::cuda {
namespace {

template <class Object, class... Shape>
uint64_t bytes_of(const Shape&... shape) {
  Arena arena(Arena::Kind::kCounting);
  const Object object(shape..., arena);
  return arena.used_bytes();
}

class CudaModule final : public Module {
 public:
  std::vector<int> architectures() const override { return compiled_architectures(); }
  int driver_version() const override { return cuda::driver_version(); }

  std::vector<Chip> devices() const override {
    std::vector<Chip> chips(count_devices());
    for (int device = 0; device < std::ssize(chips); ++device) chips[device] = describe_device(device);
    return chips;
  }

  uint64_t free_bytes(int device) const override {
    use_device(device);
    return free_device_bytes();
  }

  DeviceLimits measure_limits(int device) const override {
    use_device(device);
    return cuda::measure_limits(describe_device(device));
  }

  std::unique_ptr<DeviceBackend> make_backend(int device, const BackendPlan& plan,
                                              const BackendOptions& options) const override {
    return make_cuda_backend(device, plan, options);
  }

  uint64_t backend_bytes(const Chip& chip, const BackendPlan& plan, const BackendOptions& options) const override {
    return cuda_backend_bytes(chip, plan, options);
  }

  uint64_t matrix_bytes(WeightFormat format, int rows, int cols) const override {
    return round_up(packed_bytes(format, rows, cols), Arena::kAlignment);
  }

  uint64_t table_bytes(WeightFormat format, int rows, int cols) const override {
    return bytes_of<DeviceTable>(MatrixView{format, rows, cols});
  }

  uint64_t vector_bytes(int count) const override { return bytes_of<DeviceVector>(count); }

  uint64_t tensor_bytes(int rows, int cols, Precision precision) const override {
    return bytes_of<DeviceTensor>(rows, cols, precision);
  }

  uint64_t indices_bytes(int rows, int cols) const override { return bytes_of<DeviceIndices>(rows, cols); }

  uint64_t router_gate_bytes(int experts, int cols) const override {
    return matrix_bytes(WeightFormat::kBf16, WeightLoader::router_rows(experts), cols);
  }

  uint64_t directory_bytes(int routed_experts) const override {
    return round_up(routed_experts * sizeof(PackedMlp), Arena::kAlignment);
  }
};

constexpr CudaModule kModule;

}  // namespace
}  // namespace dunlin::cuda

const dunlin::cuda::Module* dunlin_cuda_module(uint64_t version) {
  return version == dunlin::cuda::kModuleVersion ? &dunlin::cuda::kModule : nullptr;
}
