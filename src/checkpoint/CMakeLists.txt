dunlin_library(checkpoint
  SOURCES checkpoint.cc
  USES dunlin_base)
