# Apart, so that building the CUDA module does not build the CPU's kernels.
dunlin_library(cache_layout SOURCES cache_layout.cc USES dunlin_base)
dunlin_usable_in_modules(cache_layout)

dunlin_library(backend
  SOURCES
    gpu.cc
    host/host_backend.cc host/machine.cc host/memory.cc host/sampler.cc host/slots.cc host/thread_pool.cc
    reference/reference_backend.cc
    cpu/attention.cc cpu/block_selection.cc cpu/cpu_backend.cc cpu/kernels.cc cpu/packed_matrix.cc cpu/paged_cache.cc
    cpu/products.cc
  USES dunlin_cache_layout hwy::hwy ${CMAKE_DL_LIBS})

# The truth must round alike on every machine and in every batch; vectorising its loops changes no bit.
set_source_files_properties(reference/reference_backend.cc PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
