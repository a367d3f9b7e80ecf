#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/length_limits.h"
#include "text/grammar/token_mask.h"

namespace dunlin::grammar {

// Counts the characters of one string. An escape is one, and so is a pair of surrogates.
class CharCounter {
 public:
  explicit CharCounter(Quoting quoting) : quoting_(quoting) {}

  // Removes the string's bytes from the front of `text`. True if that included the one that closes it.
  bool read(std::string_view& text);

  int64_t count() const { return count_; }
  bool in_escape() const { return escape_read_ < escape_size_; }

 private:
  Quoting quoting_;
  int64_t count_ = 0;
  int escape_read_ = 0;
  int escape_size_ = 0;
  bool surrogate_ = false;
};

// What each token of a vocabulary adds to a string.
struct TokenLengths {
  // The texts must outlive this.
  TokenLengths(std::span<const std::string> token_texts, Quoting quoting);

  // A token that may open a string and go on in it.
  struct Opener {
    TokenId token;
    int64_t most_chars;    // after a place where a string may open
    int64_t least_closed;  // the length of a string that it may also close, other than an empty one
  };

  std::span<const std::string> texts;
  std::map<int64_t, std::vector<uint32_t>> at_most;  // masks, by the characters added
  std::vector<std::pair<TokenId, int64_t>> closers;  // and the characters before the end
  std::vector<Opener> openers;
};

// One grammar's limits, for one vocabulary.
struct LengthPlan {
  LengthPlan(LengthLimits grammar_limits, std::shared_ptr<const TokenLengths> token_lengths);

  LengthLimits limits;
  std::shared_ptr<const TokenLengths> tokens;
  std::vector<TokenId> risky_openers;  // which may break a limit of the string that they open
};

// Holds the strings of one reply to their lengths.
class LengthCounter {
 public:
  // Whether the grammar allows this text next.
  using MayCome = std::function<bool(const std::string&)>;

  LengthCounter(const LengthPlan& plan, MayCome may_come);

  // Narrows the grammar's mask. False if the limit turns out not to apply, and the mask must be made again.
  bool restrict(TokenMask mask);

  struct OpenString {
    CharCounter chars;
    Count limit;
    bool has_one_limit = true;

    // The grammar itself rules on empty strings.
    bool is_too_short(int64_t length) const { return length > 0 && length < limit.min; }

    struct Outcome {
      bool closed, fits;
    };
    Outcome read(std::string_view& text);
  };

  struct Step {
    std::optional<OpenString> string;  // after the token
    bool fits = true;
    std::string signed_text;  // if not empty, the grammar takes this for the token, to choose among limits
  };

  // Before the grammar has taken the token.
  Step step(TokenId token) const;
  void advance(const Step& step) { string_ = step.string; }

  bool may_end() const;

 private:
  void open_string(std::string& head, std::string_view rest, Step& step) const;
  void restrict_string(const OpenString& string, TokenMask mask) const;
  bool allow_an_ending(TokenMask mask) const;

  const LengthPlan& plan_;
  const TokenLengths& tokens_;
  const Quoting quoting_;
  MayCome may_come_;
  std::optional<OpenString> string_;
};

}  // namespace dunlin::grammar
