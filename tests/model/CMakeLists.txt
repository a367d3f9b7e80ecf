dunlin_test(model SOURCES memory_plan_test.cc USES dunlin_model)
dunlin_test(gpu_memory SOURCES gpu_memory_test.cc USES dunlin_model dunlin_cuda_on_emulator)

add_executable(kl_divergence kl_divergence.cc)
target_link_libraries(kl_divergence PRIVATE dunlin_model)
