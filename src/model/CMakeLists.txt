dunlin_library(model SOURCES decoder.cc memory_plan.cc USES dunlin_checkpoint dunlin_backend)
