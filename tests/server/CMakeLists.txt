dunlin_test(server
  SOURCES api_test.cc connection_test.cc conversation_test.cc request_json_test.cc test_server.cc
  USES dunlin_server
  LABELS concurrency)
