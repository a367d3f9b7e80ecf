# tests/e2e compares this program's answers with those of transformers.
add_executable(text_driver driver.cc)
target_link_libraries(text_driver PRIVATE dunlin_text)
