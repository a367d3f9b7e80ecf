dunlin_library(text
  SOURCES added_tokens.cc bpe.cc detokenizer.cc nfc.cc regex.cc tokenizer.cc tokenizer_config.cc tokenizer_files.cc
          utf8.cc
  USES dunlin_base PkgConfig::pcre2 PkgConfig::utf8proc)
