dunlin_test(engine SOURCES engine_test.cc scheduler_test.cc USES dunlin_engine LABELS concurrency)
