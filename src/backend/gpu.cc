#include "backend/gpu.h"

#include <dlfcn.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>

#include "base/error.h"
#include "base/files.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;

constexpr int kOldestDriver = 13000;
constexpr std::string_view kDriverNeeded = "NVIDIA driver 580 or newer (CUDA 13.0)";

// From the driver's CUresult.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  return {fs::directory_iterator(folder, ignored), fs::directory_iterator()};
}

std::string first_word_of(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

void require_driver(int version) {
  if (version == 0) fail("its driver is not installed (libcuda.so.1 does not load). Install {}", kDriverNeeded);
  if (version < kOldestDriver) {
    fail("its driver supports only CUDA {}.{}. Install {}", version / 1000, version % 1000 / 10, kDriverNeeded);
  }
}

template <class... Args>
int call_driver(void* driver, const char* name, Args... args) {
  const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(driver, name));
  if (function == nullptr) fail("libcuda.so.1 has no {}. Install {}", name, kDriverNeeded);
  return function(args...);
}

// Asks the driver itself, so that the answer does not depend on there being a module.
std::optional<std::string> why_no_gpu(std::string_view visible) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const int status = driver == nullptr ? kStubLibrary : call_driver(driver, "cuInit", 0U);
  if (status == kStubLibrary) {
    if (has_gpu_hardware()) require_driver(0);
    return "no NVIDIA GPU or driver was found";
  }
  if (status == kNoDevice) {
    if (!visible.empty() &&
        (std::isdigit(visible[0]) != 0 || visible.starts_with("GPU-") || visible.starts_with("MIG-"))) {
      fail("CUDA_VISIBLE_DEVICES={} names no GPU that the driver sees", visible);
    }
    return "the NVIDIA driver sees no GPU";
  }
  if (status != 0) {
    const char* cause = nullptr;
    call_driver(driver, "cuGetErrorString", status, &cause);
    fail("its driver does not start: {} (error {}). Dunlin needs {}", cause == nullptr ? "unknown cause" : cause,
         status, kDriverNeeded);
  }
  int version = 0;
  call_driver(driver, "cuDriverGetVersion", &version);
  require_driver(version);
  return std::nullopt;
}

fs::path module_beside_program() {
  fs::path path = beside_program("libdunlin-cuda.so");
  if (!fs::exists(path)) {
    fail("this build has no CUDA module ({} is missing). ./run builds one for sm_80, 89, 90, 100, 103 and 120",
         path.string());
  }
  return path;
}

}  // namespace

bool has_gpu_hardware(const fs::path& root) {
  const auto is_node = [](const fs::path& path) {
    const std::string name = path.filename();
    return name.starts_with("nvidia") && std::isdigit(name[6]) != 0;
  };
  // A card that is bound to one of these drivers, but has no node here, belongs to another container or guest.
  const auto is_free_card = [](const fs::path& device) {
    std::error_code ignored;
    const fs::path driver = fs::read_symlink(device / "driver", ignored).filename();
    return first_word_of(device / "vendor") == "0x10de" && first_word_of(device / "class").starts_with("0x03") &&
           driver != "nvidia" && driver != "vfio-pci";
  };
  return std::ranges::any_of(entries_of(root / "dev"), is_node) ||
         std::ranges::any_of(entries_of(root / "sys/bus/pci/devices"), is_free_card);
}

const cuda::Module* load_cuda_module(const fs::path& path) {
  void* library = dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("the CUDA module does not load: {}", dlerror());
  const auto entry = reinterpret_cast<decltype(&dunlin_cuda_module)>(dlsym(library, cuda::kEntryPoint));
  const cuda::Module* module = entry == nullptr ? nullptr : entry(cuda::kModuleVersion);
  if (module == nullptr) fail("{} is not the CUDA module of this build of Dunlin", path.string());
  return module;
}

GpuSearch find_gpu() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (visible[0] == '\0' || visible[0] == '-')) {
    return {.reason = "CUDA_VISIBLE_DEVICES hides every GPU"};
  }
  const char* other_module = std::getenv("DUNLIN_CUDA_MODULE");
  const bool is_overridden = other_module != nullptr && other_module[0] != '\0';
  if (!is_overridden) {
    if (const auto reason = why_no_gpu(visible == nullptr ? "" : visible)) return {.reason = *reason};
  }
  const cuda::Module& module = *load_cuda_module(is_overridden ? other_module : module_beside_program());
  require_driver(module.driver_version());
  const std::vector<cuda::Chip> chips = module.devices();
  if (chips.empty()) return {.reason = "the NVIDIA driver sees no GPU"};

  const std::vector<int> compiled = module.architectures();
  if (std::ranges::find(compiled, chips[0].architecture) == compiled.end()) {
    fail("{} is sm_{}, and the CUDA module is compiled only for sm_{}", chips[0].name, chips[0].architecture,
         fmt::join(compiled, ", sm_"));
  }
  return {Gpu{&module, 0, chips[0]},
          chips.size() == 1 ? "the only visible GPU"
                            : fmt::format("the first of {} GPUs; CUDA_VISIBLE_DEVICES chooses", chips.size())};
}

cuda::FastPaths fast_paths_of(const cuda::Chip& chip) {
  return {.wgmma = chip.architecture == 90, .block_scaled = chip.architecture >= 100};
}

}  // namespace dunlin
