dunlin_library(engine SOURCES engine.cc scheduler.cc stepper.cc USES dunlin_model)
