function(dunlin_source_options target)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  # Designated initialisers leave out the fields whose defaults are right.
  set(warnings -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${DUNLIN_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
endfunction()

# One library for each folder of src/. USES lists all that the folder may depend on.
function(dunlin_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(dunlin_${name} STATIC ${ARG_SOURCES})
  target_link_libraries(dunlin_${name} PUBLIC ${ARG_USES})
  dunlin_source_options(dunlin_${name})
endfunction()

# A module takes its own copy of what it uses from this library.
function(dunlin_usable_in_modules name)
  set_target_properties(dunlin_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(dunlin_${name} PRIVATE -fno-semantic-interposition)
endfunction()

# One GoogleTest program. The target LABEL_tests builds all with a label. CI runs those labelled `concurrency` under
# both sanitizers too, and `emulated` under ASan.
function(dunlin_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;LABELS" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name}_test PRIVATE DUNLIN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # Tests spend their time in the libraries, so compile them quickly.
  target_compile_options(${name}_test PRIVATE -O0 -Wall -Wextra -Wno-missing-field-initializers)
  target_link_libraries(${name}_test PRIVATE ${ARG_USES} GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}")
  foreach(label IN LISTS ARG_LABELS)
    if(NOT TARGET ${label}_tests)
      add_custom_target(${label}_tests)
    endif()
    add_dependencies(${label}_tests ${name}_test)
  endforeach()
endfunction()
