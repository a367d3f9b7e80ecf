dunlin_test(bench SOURCES bench_test.cc USES dunlin_bench)
