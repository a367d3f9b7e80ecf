dunlin_library(io
  SOURCES atomic_write.cc http.cc progress.cc
  USES dunlin_base CURL::libcurl)
