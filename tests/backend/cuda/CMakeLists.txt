# The GPU emulator. Whatever links it finds the host twin in place of src/backend/cuda/hardware.
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cc)
add_library(dunlin_gpu_emulator STATIC ${emulator_sources})
target_include_directories(dunlin_gpu_emulator PUBLIC twin ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(dunlin_gpu_emulator PUBLIC dunlin_base)
target_compile_options(dunlin_gpu_emulator PUBLIC -fno-strict-aliasing -ffp-contract=off PRIVATE -O2)
# A fake stack for each of a thousand fibres would cost too much.
target_compile_options(dunlin_gpu_emulator PUBLIC $<$<CXX_COMPILER_ID:GNU>:--param=asan-use-after-return=0>)
set_source_files_properties(emulator/fragments.cc emulator/arithmetic.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")

# The back end's own sources, as C++.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cuda/*.cu)
file(GLOB_RECURSE host_code CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cuda/*.cc)
set(backend_sources ${kernels} ${host_code})
list(FILTER backend_sources EXCLUDE REGEX "/src/backend/cuda/(runtime\\.cc$|(.*/)?library/)")
set_source_files_properties(${kernels} probes/probes.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fsanitize=alignment)
add_library(dunlin_cuda_on_emulator STATIC ${backend_sources})
target_include_directories(dunlin_cuda_on_emulator PUBLIC twin)
target_link_libraries(dunlin_cuda_on_emulator PUBLIC dunlin_gpu_emulator dunlin_backend)
target_compile_options(dunlin_cuda_on_emulator PRIVATE -O1 -fno-math-errno)

foreach(library dunlin_gpu_emulator dunlin_cuda_on_emulator)
  dunlin_source_options(${library})
  set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endforeach()

add_library(dunlin_cuda_emulated MODULE $<TARGET_OBJECTS:dunlin_cuda_on_emulator>)
target_link_libraries(dunlin_cuda_emulated PRIVATE dunlin_gpu_emulator dunlin_backend)
target_link_options(dunlin_cuda_emulated PRIVATE LINKER:--no-undefined)
set_target_properties(dunlin_cuda_emulated PROPERTIES OUTPUT_NAME dunlin-cuda-emulated LINKER_LANGUAGE CXX)

add_subdirectory(probes)
dunlin_test(gpu_hardware_emulated SOURCES probes/probes.cu USES dunlin_gpu_emulator probe_tests LABELS emulated)
# An entry of its own, so that ctest shows when the headers are missing.
add_test(NAME gpu_layouts_emulated COMMAND gpu_hardware_emulated_test --gtest_filter=Layouts.*)
set_tests_properties(gpu_layouts_emulated PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
dunlin_test(gpu_emulator SOURCES emulator_test.cc USES dunlin_gpu_emulator LABELS emulated)

# The operation suite, on emulated chips and on this machine's GPU.
add_library(cuda_suite OBJECT operations_test.cc ../sampler_test.cc)
target_include_directories(cuda_suite PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(cuda_suite PUBLIC dunlin_selftest GTest::gmock)
target_compile_options(cuda_suite PRIVATE -O0 -Wall -Wextra -Wno-missing-field-initializers)

add_library(emulated_subjects OBJECT emulated_subjects.cc)
target_link_libraries(emulated_subjects PUBLIC dunlin_cuda_on_emulator dunlin_selftest)
dunlin_test(cuda_emulated SOURCES block_scaled_test.cc steps_test.cc USES emulated_subjects cuda_suite dunlin_engine LABELS emulated)
dunlin_test(cuda_mistakes SOURCES mistakes_test.cc USES emulated_subjects)

function(add_cases name program filter label)
  add_test(NAME ${name} COMMAND ${program}_test --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES LABELS "${label}")
endfunction()

# The checks of one chip. The slow ones are left out under ASan.
function(add_chip chip label slow_label)
  set(slow "*/${chip}_*at_1048575*:*/${chip}_*past_131072*:*/${chip}_*outgrows_a_sort*")
  add_cases(cuda_emulated_${chip} cuda_emulated "*/${chip}_*-${slow}" "${label}")
  add_cases(cuda_emulated_${chip}_slow cuda_emulated "${slow}" "${slow_label}")
endfunction()

set_tests_properties(cuda_emulated PROPERTIES ENVIRONMENT "GTEST_FILTER=-*/sm80_*:*/sm90_*:*/sm90wgmma_*:*/sm120_*")
add_chip(sm90wgmma emulated "")
add_chip(sm80 "" full)
add_chip(sm90 full full)
add_chip(sm120 "" full)
# How work is split depends on the size of the chip.
add_cases(cuda_emulated_whole_h100 cuda_emulated "*/sm90wgmma_*" full)
set_tests_properties(cuda_emulated_whole_h100 PROPERTIES ENVIRONMENT DUNLIN_EMULATED_MULTIPROCESSORS=132)
# Under ASan the portable kernels get only these, as a whole chip takes minutes there.
add_cases(cuda_emulated_sm80_briefly cuda_emulated
          "*/sm80_linear_*:*/sm80_experts_*:*/sm80_dense_batch_*:*/sm80_sparse_prefill_fp8:*/sm80_sparse_forced_*" emulated)
set_tests_properties(cuda_mistakes PROPERTIES ENVIRONMENT GTEST_FILTER=*.OnHopper)
add_cases(cuda_mistakes_on_ampere cuda_mistakes *.OnAmpere full)

dunlin_test(cuda_on_gpu SOURCES gpu_subjects.cc USES cuda_suite LABELS gpu)
set_tests_properties(cuda_on_gpu PROPERTIES SKIP_RETURN_CODE 77)
