dunlin_test(server
  SOURCES api_test.cc connection_test.cc conversation_test.cc request_json_test.cc test_server.cc
  USES dunlin_server
  LABELS concurrency)

# tests/e2e drives real clients against this program.
add_executable(scripted_server scripted_server.cc)
target_compile_options(scripted_server PRIVATE -O0)
target_link_libraries(scripted_server PRIVATE dunlin_server dunlin_engine)
