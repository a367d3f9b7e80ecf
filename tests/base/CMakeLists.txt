dunlin_test(base SOURCES numbers_test.cc USES dunlin_base)
