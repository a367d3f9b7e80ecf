# What both XGrammar and its users compile with. src/text/grammar/grammar.cc takes its log.
function(xgrammar_usage scope)
  set(folders include cpp 3rdparty/picojson 3rdparty/dlpack/include)
  list(TRANSFORM folders PREPEND ${XGRAMMAR_DIR}/)
  target_include_directories(xgrammar SYSTEM ${scope} ${folders})
  target_compile_definitions(xgrammar ${scope} XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0
                                               XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
endfunction()
