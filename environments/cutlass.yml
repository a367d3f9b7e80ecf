# CUTLASS's headers, which no CUDA toolkit has.
name: dunlin-cutlass
channels:
  - conda-forge
dependencies:
  - cutlass >=4.3,<5
