#pragma once

#include <array>
#include <cstdint>

#include "backend/cuda/runtime.h"
#include "backend/cuda/step_state.h"
#include "backend/cuda/views.h"
#include "backend/sampling_rules.h"

// Sampling is a few passes over the logits. In each, several blocks share a row, and the last to arrive concludes for
// it. Weights are added as integers, so neither the order of the blocks nor the size of the batch changes a result.
namespace dunlin::cuda {

using Wide = unsigned long long;  // the 64-bit type that atomics take

constexpr int kGroupTokens = 256;  // a warp's share of a row at a time
constexpr int kBlockGroups = 8;
constexpr int kDigitBits = 10;
constexpr int kDigits = 1 << kDigitBits;

// What a sequence's settings and tokens do to one token's logit. All zero, nothing.
struct TokenMark {
  static constexpr uint32_t kMostOccurrences = (1 << 20) - 1;

  constexpr void note(bool in_reply) {
    const uint32_t seen = std::max<uint32_t>(occurrences, 1) + (in_reply ? 1 : 0);
    if (seen <= kMostOccurrences) occurrences = seen;
  }

  uint32_t occurrences : 20;  // 0 without penalties or if the sequence lacks it; else 1 more than the reply has
  uint32_t bias : 11;         // 0 for none; else 1 more than its place among the slot's biases
  uint32_t stops : 1;
};
static_assert(kMaxBiasedTokens < 1 << 11);

struct RowRequest {
  int slot = 0;
  TokenId next_token = kSampledToken;
  int listed = kNoLogprobs;
  bool adjusts = false;
  bool bans = false;
  bool draws = false;  // neither known nor greedy
  Penalties penalties;
  float inverse_temperature = 0;
  float lowest_weight = 0;
  int top_k = 0;
  float top_p = 1;
  double fraction = 0;
  const uint32_t* mask = nullptr;  // the words of a RowMask, on the device
};

// What one pass leaves for the next.
struct RowProgress {
  // Blocks add to these. The end of the first pass clears them.
  Wide best;
  Wide mass;
  uint32_t highest_raw;
  int above;
  int arrivals;

  bool finite;
  float raw_maximum;
  float maximum;    // of the adjusted logits
  float floor;      // the lowest weight that is kept
  uint32_t digits;  // the leading bits of the next floor
  Wide wanted;      // the count or mass still to be kept among the weights with those bits
  TokenId token;
};

struct SampledRow {
  TokenId token;
  bool finite;
  int listed;
  float logprob;
  int rank;
  std::array<TokenLogprob, kMaxLogprobs> top;
};

struct SamplingPass {
  FloatRows logits;
  int rows = 0;
  int blocks_per_row = 0;
  const RowRequest* requests = nullptr;
  SampledRow* results = nullptr;  // pinned
  RowProgress* progress = nullptr;
  Rows<Wide> histograms;  // kDigits; zero between passes
  Rows<uint32_t> peaks;   // the key of each group's highest adjusted logit
  Rows<Wide> groups;      // a number for each group, within a pass

  // By slot.
  Rows<TokenMark> marks;
  Rows<float> biases;
  const int* damaged = nullptr;
  TokenId* last_sampled = nullptr;
};

enum class Measure { kCount, kMass };

// In this order. The first settles the rows that need no draw.
void find_best(Stream& stream, const SamplingPass& pass);
// Raises the floor for top_k, or for top_p.
void raise_floor(Stream& stream, const SamplingPass& pass, Measure measure);
void draw(Stream& stream, const SamplingPass& pass);
// Log-probabilities, ranks and lists.
void score(Stream& stream, const SamplingPass& pass);

}  // namespace dunlin::cuda
