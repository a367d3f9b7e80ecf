dunlin_library(base
  SOURCES files.cc json.cc log.cc matrix.cc
  USES fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json Threads::Threads)
target_compile_definitions(dunlin_base PUBLIC DUNLIN_VERSION="${PROJECT_VERSION}")
