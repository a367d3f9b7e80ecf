#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace dunlin {

// A vocabulary of byte strings and its ranked merges. Once filled, encoding is safe from any thread.
class Bpe {
 public:
  // With `ignore_merges`, a word that is in the vocabulary is that token, whatever the merges would make of it.
  Bpe(size_t max_tokens, size_t max_merges, bool ignore_merges);

  // Each id and each text is added once.
  void add_token(TokenId id, std::string_view bytes);

  // Merges are added best first. Returns false unless both parts and their join are tokens.
  bool add_merge(std::string_view left, std::string_view right);

  // Gives an id a text to decode to, without making it a token that encoding can produce.
  void set_text(TokenId id, std::string_view bytes);

  std::optional<TokenId> find(std::string_view bytes) const;
  std::string_view text(TokenId id) const;
  int id_count() const { return static_cast<int>(texts_.size()); }

  // One thread's state for encoding. It must not outlive the Bpe.
  class Encoder {
   public:
    explicit Encoder(const Bpe& bpe) : bpe_(bpe) {}

    // Appends the tokens of a word. As in `tokenizers`, a byte that is not in the vocabulary is left out.
    void encode(std::string_view word, std::vector<TokenId>& ids);

   private:
    // A node of the word's linked list, and what merging it with the next one would give.
    struct Symbol {
      TokenId id;
      int32_t previous, next;
      TokenId merged;
    };

    void merge(std::string_view word, std::vector<TokenId>& ids);
    uint64_t rank_pair(int32_t left);
    void update(int32_t position, uint64_t key);

    const Bpe& bpe_;
    std::vector<Symbol> symbols_;
    // A tournament tree: each leaf is a symbol's rank and position, and node 1 is the least. Unlike a heap, it has no
    // branches to mispredict and no stale entries.
    std::vector<uint64_t> best_;
  };

 private:
  static constexpr TokenId kNoToken = -1;
  static constexpr uint32_t kNoRank = UINT32_MAX;

  struct Word {
    uint64_t head = 0;  // the first 8 bytes, so that a short word is compared without another cache miss
    TokenId id = kNoToken;
    uint16_t length = 0;
    // The text is known to encode to this token alone. Learnt on first use, so that most words take one look-up.
    mutable bool reached = false;
  };

  struct Merge {
    uint64_t pair = 0;
    uint32_t rank = kNoRank;
    TokenId id = kNoToken;
  };

  struct Text {
    uint32_t offset = 0, length = 0;
  };

  // Both tables are open-addressed. These give the key's slot, or the free one where it belongs.
  size_t word_slot(std::string_view bytes) const;
  size_t merge_slot(uint64_t pair) const;
  size_t filter_bit(uint64_t pair) const;

  std::vector<Word> words_;
  std::vector<Merge> merges_;
  std::vector<bool> may_merge_;  // by a pair's hash. Most pairs do not merge, and this is small enough to stay in cache
  std::vector<Text> texts_;
  std::string text_bytes_;
  std::array<TokenId, 256> byte_tokens_;
  uint32_t next_rank_ = 0;
  bool ignore_merges_;
};

}  // namespace dunlin
