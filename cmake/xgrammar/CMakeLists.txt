# XGrammar's C++ library, from the source package in XGRAMMAR_DIR. Its own build takes several times as long.
cmake_minimum_required(VERSION 3.25)
project(xgrammar LANGUAGES CXX)

function(xgrammar_files variable)
  list(TRANSFORM ARGN PREPEND ${XGRAMMAR_DIR}/cpp/)
  file(GLOB files ${ARGN})
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

xgrammar_files(per_token earley_parser.cc grammar_matcher.cc grammar_compiler.cc)
xgrammar_files(per_state compiled_grammar.cc fsm.cc fsm_builder.cc grammar_builder.cc grammar_functor.cc tokenizer_info.cc)
xgrammar_files(readers grammar.cc grammar_parser.cc grammar_printer.cc json_schema_converter.cc lark_converter.cc
               regex_converter.cc structural_tag.cc suffix_automata.cc support/recursion_guard.cc testing.cc)
xgrammar_files(dialects converter_ext/*.cc)

add_library(xgrammar STATIC ${per_token} ${per_state} ${readers} ${dialects})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON EXPORT_COMPILE_COMMANDS OFF
                                          UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${per_token} PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(${per_state} PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(${dialects} PROPERTIES UNITY_GROUP dialects)
target_compile_options(xgrammar PRIVATE -O0 -w)
include(${CMAKE_CURRENT_LIST_DIR}/usage.cmake)
xgrammar_usage(PUBLIC)
