dunlin_test(text SOURCES chat_template_test.cc detokenizer_test.cc tokenizer_test.cc USES dunlin_text LABELS concurrency)
dunlin_test(reply SOURCES reply_parser_test.cc reply_round_trip_test.cc USES dunlin_text)
dunlin_test(constraint SOURCES constraint_test.cc USES dunlin_text)

# tests/e2e compares this program's answers with those of transformers.
add_executable(text_driver driver.cc)
target_compile_options(text_driver PRIVATE -O0)
target_include_directories(text_driver PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(text_driver PRIVATE dunlin_text)
