dunlin_test(backend
  SOURCES gpu_test.cc operations_test.cc sampler_test.cc samplers.cc wrong_variants_test.cc
  USES dunlin_selftest
  LABELS concurrency)
dunlin_test(thread_pool SOURCES thread_pool_test.cc USES dunlin_backend LABELS concurrency)
