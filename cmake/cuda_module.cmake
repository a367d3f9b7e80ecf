# libdunlin-cuda.so, beside the program. The CUDA runtime is linked in, so it needs only the driver.
set(known_architectures 80 89 90a 100a 103a 120a)
foreach(architecture IN LISTS DUNLIN_CUDA_ARCHITECTURES)
  if(NOT architecture IN_LIST known_architectures)
    message(FATAL_ERROR "DUNLIN_CUDA_ARCHITECTURES has '${architecture}', which is not one of ${known_architectures}")
  endif()
endforeach()

# Machine code only: without PTX, the driver has nothing to compile at start.
list(TRANSFORM DUNLIN_CUDA_ARCHITECTURES APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
find_package(CUDAToolkit 13 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/backend/cuda/*.cc src/backend/cuda/*.cu)
list(FILTER sources EXCLUDE REGEX "/library/cutlass_")
add_library(dunlin_cuda MODULE ${sources})
target_link_libraries(dunlin_cuda PRIVATE dunlin_cache_layout CUDA::cudart_static)
target_link_options(dunlin_cuda PRIVATE LINKER:--no-undefined)
dunlin_source_options(dunlin_cuda)
string(REPLACE "a" "" numbers "${DUNLIN_CUDA_ARCHITECTURES}")
list(JOIN numbers "," numbers)
set_source_files_properties(src/backend/cuda/runtime.cc PROPERTIES COMPILE_DEFINITIONS DUNLIN_CUDA_ARCHITECTURES=${numbers})

set(flags --expt-relaxed-constexpr -lineinfo --compress-mode=size -Xfatbin=-compress-all -Xptxas=--warn-on-spills)
set(launcher ${CMAKE_CUDA_COMPILER_LAUNCHER})
if(DUNLIN_WERROR)
  list(APPEND flags --Werror=all-warnings -Xptxas=--warning-as-error)
  list(PREPEND launcher bash ${PROJECT_SOURCE_DIR}/tools/strict_nvcc.sh)
endif()
target_compile_options(dunlin_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
set_target_properties(dunlin_cuda PROPERTIES OUTPUT_NAME dunlin-cuda LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None
                                             CUDA_COMPILER_LAUNCHER "${launcher}")

# CUTLASS's kernels take minutes to compile, so each family's are built only for its own chips. They keep a few
# registers on the stack between tiles, which is not ours to forbid.
foreach(family 10 12)
  set(chips ${CMAKE_CUDA_ARCHITECTURES})
  list(FILTER chips INCLUDE REGEX "^${family}[0-9]a")
  if(NOT chips)
    continue()
  elseif(NOT CUTLASS_INCLUDE_DIR)
    message(FATAL_ERROR "A module for sm_100, sm_103 or sm_120 needs CUTLASS's headers: set CUTLASS_INCLUDE_DIR")
  endif()
  set(target dunlin_cutlass_sm${family}0)
  add_library(${target} OBJECT src/backend/cuda/library/cutlass_sm${family}0.cu)
  dunlin_source_options(${target})
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr --compress-mode=size -Xfatbin=-compress-all)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${chips}" POSITION_INDEPENDENT_CODE ON
                                             CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(dunlin_cuda PRIVATE ${target})
  set_property(SOURCE src/backend/cuda/library/block_scaled_gemm.cc APPEND
               PROPERTY COMPILE_DEFINITIONS DUNLIN_CUTLASS_SM${family}0)
endforeach()
