cmake_minimum_required(VERSION 3.25)
project(dunlin VERSION 0.1.0 LANGUAGES CXX)

option(DUNLIN_TESTS "Build the tests" ON)
option(DUNLIN_WERROR "Treat warnings in src/ as errors" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

foreach(folder base io checkpoint text backend model engine server bench cli)
  add_subdirectory(src/${folder})
  if(DUNLIN_TESTS AND EXISTS ${CMAKE_SOURCE_DIR}/tests/${folder}/CMakeLists.txt)
    add_subdirectory(tests/${folder})
  endif()
endforeach()
add_subdirectory(benchmarks)
