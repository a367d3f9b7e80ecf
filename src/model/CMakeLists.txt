dunlin_library(model SOURCES decoder.cc gpu_memory.cc memory_plan.cc USES dunlin_checkpoint dunlin_backend)
