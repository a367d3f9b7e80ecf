dunlin_library(base
  SOURCES files.cc json.cc log.cc matrix.cc
  USES fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json Threads::Threads)
target_compile_definitions(dunlin_base PUBLIC DUNLIN_VERSION="${PROJECT_VERSION}")
dunlin_usable_in_modules(base)
# A program exports log::write, which then overrides a module's copy, so that there is one log.
target_link_options(dunlin_base INTERFACE LINKER:--export-dynamic-symbol=_ZN6dunlin3log5write*)
