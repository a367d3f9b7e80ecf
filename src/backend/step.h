#pragma once

#include <vector>

#include "backend/sampling.h"

// A step is plain data that names changes. Tokens, lengths and page tables live with the back end, so the host can
// plan a step before it knows the tokens of the one before.
namespace dunlin {

// Gives a slot to a sequence, with an empty page table.
struct SlotStart {
  int slot = 0;
  std::vector<TokenId> tokens;  // the prompt, and after a preemption the reply so far
  int prompt_length = 0;
  int cached = 0;  // leading tokens whose keys and values are already in the pages
  SamplingParams sampling;
};

// Appends a page to a slot's table.
struct PageGrant {
  int slot = 0;
  int page = 0;
};

// Computes a slot's next `rows` positions. The last `outputs` of them get logits: a row scores the token that follows
// it, or, where none does yet, samples one and appends it.
struct Segment {
  int slot = 0;
  int rows = 0;
  int outputs = 0;
};

struct Step {
  std::vector<SlotStart> starts;
  std::vector<PageGrant> grants;
  std::vector<Segment> segments;
};

struct RowOutput {
  ScoredToken token;
  bool finite = true;  // false if any logit, or any head of the sequence so far, was not; the token then means nothing
};

// One entry for each output row, in the order of the segments.
using StepResult = std::vector<RowOutput>;

}  // namespace dunlin
