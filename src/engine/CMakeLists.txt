dunlin_library(engine SOURCES engine.cc scheduler.cc USES dunlin_model)
