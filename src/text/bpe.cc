#include "text/bpe.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <functional>

#include "base/error.h"

namespace dunlin {
namespace {

size_t table_size(size_t entries) { return std::bit_ceil(2 * entries + 1); }

uint64_t mix(uint64_t key) {
  const __uint128_t product = static_cast<__uint128_t>(key) * 0x9E3779B97F4A7C15;
  return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product) >> 32;
}

uint64_t pack(uint32_t high, uint32_t low) { return static_cast<uint64_t>(high) << 32 | low; }

template <class Integer>
uint64_t load(const char* bytes) {
  Integer value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// With the length, this identifies a word of up to 8 bytes. Overlapping loads avoid a loop over them.
uint64_t head_of(std::string_view word) {
  const char* bytes = word.data();
  const size_t size = word.size();
  if (size >= 8) return load<uint64_t>(bytes);
  if (size >= 4) return load<uint32_t>(bytes) << 32 | load<uint32_t>(bytes + size - 4);
  if (size >= 2) return load<uint16_t>(bytes) << 16 | load<uint16_t>(bytes + size - 2);
  return size == 1 ? load<uint8_t>(bytes) : 0;
}

}  // namespace

Bpe::Bpe(size_t max_tokens, size_t max_merges, bool ignore_merges)
    : words_(table_size(max_tokens)),
      merges_(table_size(max_merges)),
      may_merge_(4 * merges_.size()),
      ignore_merges_(ignore_merges) {
  byte_tokens_.fill(kNoToken);
}

size_t Bpe::word_slot(std::string_view bytes) const {
  const uint64_t head = head_of(bytes);
  const bool is_short = bytes.size() <= sizeof head;
  for (size_t slot = is_short ? mix(head + bytes.size()) : std::hash<std::string_view>()(bytes);; ++slot) {
    slot &= words_.size() - 1;
    const Word& word = words_[slot];
    if (word.head == head && word.length == bytes.size() && (is_short || text(word.id) == bytes)) return slot;
    if (word.id == kNoToken) return slot;
  }
}

size_t Bpe::filter_bit(uint64_t pair) const { return mix(pair) & (may_merge_.size() - 1); }

size_t Bpe::merge_slot(uint64_t pair) const {
  for (size_t slot = mix(pair);; ++slot) {
    slot &= merges_.size() - 1;
    if (merges_[slot].pair == pair || merges_[slot].rank == kNoRank) return slot;
  }
}

void Bpe::set_text(TokenId id, std::string_view bytes) {
  if (bytes.size() > UINT16_MAX) fail("token {} is longer than {} bytes", id, UINT16_MAX);
  if (id >= id_count()) texts_.resize(id + 1);
  texts_[id] = {static_cast<uint32_t>(text_bytes_.size()), static_cast<uint32_t>(bytes.size())};
  text_bytes_ += bytes;
}

void Bpe::add_token(TokenId id, std::string_view bytes) {
  set_text(id, bytes);
  words_[word_slot(bytes)] = {head_of(bytes), id, static_cast<uint16_t>(bytes.size()), ignore_merges_};
  if (bytes.size() == 1) byte_tokens_[static_cast<uint8_t>(bytes[0])] = id;
}

bool Bpe::add_merge(std::string_view left, std::string_view right) {
  const auto left_id = find(left), right_id = find(right), joined = find(std::string(left).append(right));
  if (!left_id || !right_id || !joined) return false;
  const uint64_t pair = pack(*left_id, *right_id);
  merges_[merge_slot(pair)] = {pair, next_rank_++, *joined};
  may_merge_[filter_bit(pair)] = true;
  return true;
}

std::optional<TokenId> Bpe::find(std::string_view bytes) const {
  const TokenId id = words_[word_slot(bytes)].id;
  return id == kNoToken ? std::nullopt : std::optional(id);
}

std::string_view Bpe::text(TokenId id) const {
  if (id < 0 || id >= id_count()) return {};
  return {text_bytes_.data() + texts_[id].offset, texts_[id].length};
}

void Bpe::Encoder::encode(std::string_view word, std::vector<TokenId>& ids) {
  const Word& entry = bpe_.words_[bpe_.word_slot(word)];
  if (entry.id == kNoToken) return merge(word, ids);
  const std::atomic_ref reached(entry.reached);
  if (reached.load(std::memory_order_relaxed)) return ids.push_back(entry.id);
  const size_t before = ids.size();
  merge(word, ids);
  if (ids.size() == before + 1 && ids.back() == entry.id) reached.store(true, std::memory_order_relaxed);
}

uint64_t Bpe::Encoder::rank_pair(int32_t left) {
  Symbol& symbol = symbols_[left];
  if (symbol.next == std::ssize(symbols_)) return pack(kNoRank, left);
  const uint64_t pair = pack(symbol.id, symbols_[symbol.next].id);
  if (!bpe_.may_merge_[bpe_.filter_bit(pair)]) return pack(kNoRank, left);
  const Merge& merge = bpe_.merges_[bpe_.merge_slot(pair)];
  symbol.merged = merge.id;
  return pack(merge.rank, left);
}

void Bpe::Encoder::update(int32_t position, uint64_t key) {
  uint64_t* const tree = best_.data();
  for (size_t node = symbols_.size() + position; node > 1; node /= 2) {
    tree[node] = key;
    key = std::min(key, tree[node ^ 1]);
  }
  tree[1] = key;
}

void Bpe::Encoder::merge(std::string_view word, std::vector<TokenId>& ids) {
  symbols_.clear();
  symbols_.reserve(word.size());
  int32_t count = 0;
  for (const char byte : word) {
    const TokenId id = bpe_.byte_tokens_[static_cast<uint8_t>(byte)];
    if (id == kNoToken) continue;
    symbols_.push_back({.id = id, .previous = count - 1, .next = count + 1});
    ++count;
  }
  if (count == 0) return;
  const size_t leaves = count;
  best_.resize(2 * leaves);
  for (int32_t i = 0; i < count; ++i) best_[leaves + i] = rank_pair(i);
  for (size_t node = leaves - 1; node > 0; --node) best_[node] = std::min(best_[2 * node], best_[2 * node + 1]);

  while (best_[1] >> 32 != kNoRank) {
    const auto position = static_cast<int32_t>(best_[1]);
    Symbol& left = symbols_[position];
    const int32_t right = left.next;
    left.id = left.merged;
    left.next = symbols_[right].next;
    if (left.next < count) symbols_[left.next].previous = position;
    const uint64_t with_next = rank_pair(position);
    if (left.previous >= 0) update(left.previous, rank_pair(left.previous));
    update(position, with_next);
    update(right, pack(kNoRank, right));
  }
  for (int32_t i = 0; i < count; i = symbols_[i].next) ids.push_back(symbols_[i].id);
}

}  // namespace dunlin
