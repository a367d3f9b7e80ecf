dunlin_test(model SOURCES memory_plan_test.cc USES dunlin_model)

add_executable(kl_divergence kl_divergence.cc)
target_link_libraries(kl_divergence PRIVATE dunlin_model)
