dunlin_library(backend
  SOURCES
    cache_layout.cc gpu.cc
    host/host_backend.cc host/machine.cc host/memory.cc host/sampler.cc host/slots.cc host/thread_pool.cc
    reference/reference_backend.cc
    cpu/attention.cc cpu/block_selection.cc cpu/cpu_backend.cc cpu/kernels.cc cpu/packed_matrix.cc cpu/paged_cache.cc
    cpu/products.cc
  USES dunlin_base hwy::hwy ${CMAKE_DL_LIBS})
dunlin_usable_in_modules(backend)

# The truth must round alike on every machine and in every batch; vectorising its loops changes no bit.
set_source_files_properties(reference/reference_backend.cc PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
