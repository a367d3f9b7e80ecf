#pragma once

#include <memory>
#include <optional>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;
struct pcre2_real_match_context_8;

namespace dunlin {

// A pattern of tokenizer.json, compiled to machine code by PCRE2.
class Regex {
 public:
  // The patterns are written for Oniguruma. Throws an Error for syntax that the two engines read differently.
  static Regex from_oniguruma(std::string_view pattern);
  static Regex from_pcre(std::string_view pattern);
  static Regex literal(std::string_view text);

  struct Match {
    size_t begin, end;
  };

  // One thread's state for searching. It must not outlive the Regex.
  class Searcher {
   public:
    explicit Searcher(const Regex& regex);

    // The first match at or after `from`, never empty. The text must be valid UTF-8.
    std::optional<Match> find(std::string_view text, size_t from);

   private:
    const Regex* regex_;
    std::shared_ptr<pcre2_real_match_data_8> data_;
    const size_t* offsets_;
  };

 private:
  Regex(std::string_view pattern, unsigned options);

  std::shared_ptr<pcre2_real_code_8> code_;
  std::shared_ptr<pcre2_real_match_context_8> limits_;
};

}  // namespace dunlin
