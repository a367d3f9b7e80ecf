# The CUDA toolkit, for a machine that does not have this release. Its runtime is linked into the module.
name: dunlin-cuda
channels:
  - conda-forge
dependencies:
  - cuda-version 13.0.*
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-cccl
