add_executable(dunlin bench.cc chat.cc device.cc load_model.cc main.cc options.cc selftest.cc timing_report.cc serve.cc start_engine.cc
                      terminal.cc)
target_link_libraries(dunlin PRIVATE dunlin_bench dunlin_checkpoint dunlin_engine dunlin_selftest dunlin_server
                                     CLI11::CLI11 PkgConfig::libedit)
dunlin_source_options(dunlin)
# CLI11 runs once, and is slow to optimise.
set_source_files_properties(bench.cc main.cc options.cc PROPERTIES COMPILE_OPTIONS -O0)
