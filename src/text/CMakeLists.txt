dunlin_library(text
  SOURCES added_tokens.cc bpe.cc chat_template.cc detokenizer.cc nfc.cc regex.cc tokenizer.cc tokenizer_config.cc
          tokenizer_files.cc utf8.cc
          constraint_compiler.cc grammar/branches.cc grammar/ebnf.cc grammar/grammar.cc grammar/json_rules.cc
          grammar/m3_rules.cc grammar/pattern.cc grammar/reply_constraint.cc grammar/shapes.cc grammar/sources.cc
          grammar/length_counter.cc grammar/vocabulary.cc
          jinja/access.cc jinja/builtins.cc jinja/evaluator.cc jinja/expression_parser.cc jinja/filters.cc
          jinja/lexer.cc jinja/methods.cc jinja/operators.cc jinja/parser.cc jinja/predicates.cc jinja/print.cc
          jinja/python_strings.cc jinja/value.cc
          reply_parser.cc reply/json_text.cc reply/m3_arguments.cc reply/m3_reader.cc reply/m3_value.cc
          reply/qwen3_reader.cc reply/schema.cc
  USES dunlin_base PkgConfig::pcre2 PkgConfig::utf8proc)
target_link_libraries(dunlin_text PRIVATE xgrammar)
