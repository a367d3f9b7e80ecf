#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "backend/cuda/module.h"

// Finds a GPU, and loads the CUDA module for it.
namespace dunlin {

struct Gpu {
  const cuda::Module* module = nullptr;
  int index = 0;
  cuda::Chip chip;
};

struct GpuSearch {
  std::optional<Gpu> gpu;
  std::string reason;  // why this one, or why none
};

// The first visible GPU. Throws an Error where there is one that cannot be used. The module is the one beside the
// program, unless DUNLIN_CUDA_MODULE names another.
GpuSearch find_gpu();

// It stays loaded until the process ends.
const cuda::Module* load_cuda_module(const std::filesystem::path& path);

// Whether the machine under `root` has an NVIDIA GPU that this process could use, given the driver.
bool has_gpu_hardware(const std::filesystem::path& root = "/");

// All that the chip has, before any has been checked.
cuda::FastPaths fast_paths_of(const cuda::Chip& chip);

}  // namespace dunlin
