dunlin_library(bench
  SOURCES fixed_length.cc load.cc metrics.cc prompt_tokenizer.cc reply_stream.cc result.cc target.cc workload.cc
  USES dunlin_base dunlin_io dunlin_text)
