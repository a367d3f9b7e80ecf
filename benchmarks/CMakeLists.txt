add_executable(bandwidth bandwidth.cc)
target_link_libraries(bandwidth PRIVATE hwy::hwy Threads::Threads)
target_include_directories(bandwidth PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
dunlin_source_options(bandwidth)

add_executable(reply_parsing reply_parsing.cc)
target_include_directories(reply_parsing PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(reply_parsing PRIVATE dunlin_text)
dunlin_source_options(reply_parsing)

add_executable(constraints constraints.cc)
target_compile_options(constraints PRIVATE -O0)
target_link_libraries(constraints PRIVATE dunlin_text)
dunlin_source_options(constraints)
