# A stand-in that tests/e2e/test_device.py puts before the program.
add_library(fake_driver MODULE fake_driver.cc)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                                             LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin/fake-driver)
