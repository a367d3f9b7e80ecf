#include "backend/cuda/library/matmul_library.h"

#include <dlfcn.h>

#include <memory>

#include "base/error.h"

// Calls go by name through the library's C interface, so that the build needs neither it nor its headers.
namespace dunlin::cuda {
namespace {

constexpr const char* kFileName = "libcublasLt.so.13";
constexpr int kFloat32 = 0;          // CUDA_R_32F
constexpr int kBf16 = 14;            // CUDA_R_16BF
constexpr int kComputeFloat32 = 68;  // CUBLAS_COMPUTE_32F
constexpr int kTransposeA = 3;       // CUBLASLT_MATMUL_DESC_TRANSA
constexpr int kTransposed = 1;       // CUBLAS_OP_T
constexpr size_t kWorkspaceBytes = size_t{32} << 20;

template <class Result, class... Arguments>
auto function_of(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (function == nullptr) fail("{} has no {}", kFileName, name);
  return reinterpret_cast<Result (*)(Arguments...)>(function);
}

template <class... Arguments>
void call(void* library, const char* name, Arguments... arguments) {
  const int status = function_of<int, Arguments...>(library, name)(arguments...);
  if (status != 0) fail("{} failed with status {}", name, status);
}

template <class... Arguments>
std::shared_ptr<void> create(void* library, const std::string& kind, Arguments... arguments) {
  void* object = nullptr;
  call(library, (kind + "Create").c_str(), &object, arguments...);
  return {object, function_of<int, void*>(library, (kind + "Destroy").c_str())};
}

}  // namespace

MatmulLibrary open_matmul_library(int size, Arena& arena) {
  void* library = dlopen(kFileName, RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) fail("{} cannot be loaded; add its folder to LD_LIBRARY_PATH", kFileName);
  const auto side = static_cast<uint64_t>(size);
  const auto handle = create(library, "cublasLt");
  const auto product = create(library, "cublasLtMatmulDesc", kComputeFloat32, kFloat32);
  const auto layout = create(library, "cublasLtMatrixLayout", kBf16, side, side, int64_t{size});
  call(library, "cublasLtMatmulDescSetAttribute", product.get(), kTransposeA, &kTransposed, sizeof kTransposed);
  void* workspace = arena.allocate<uint8_t>(kWorkspaceBytes);

  const size_t version = function_of<size_t>(library, "cublasLtGetVersion")();
  return {fmt::format("cuBLASLt {}.{}.{}", version / 10000, version / 100 % 100, version % 100),
          [=](Stream& stream, const uint16_t* a, const uint16_t* b, uint16_t* out) {
            const float one = 1;
            const float zero = 0;
            const void* any_algorithm = nullptr;
            call(library, "cublasLtMatmul", handle.get(), product.get(), &one, a, layout.get(), b, layout.get(), &zero,
                 out, layout.get(), out, layout.get(), any_algorithm, workspace, kWorkspaceBytes, stream.handle());
          }};
}

}  // namespace dunlin::cuda
