file(GLOB sources CONFIGURE_DEPENDS *.cc)
dunlin_library(selftest SOURCES ${sources} USES dunlin_backend)
# The checks spend their time in the back ends, so compile them quickly.
target_compile_options(dunlin_selftest PRIVATE -O1)
