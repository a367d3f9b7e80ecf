add_executable(bandwidth bandwidth.cc)
target_link_libraries(bandwidth PRIVATE hwy::hwy Threads::Threads)
target_include_directories(bandwidth PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
dunlin_source_options(bandwidth)
