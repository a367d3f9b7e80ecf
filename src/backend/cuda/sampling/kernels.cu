#include "backend/cuda/sampling/row_tools.cuh"

namespace dunlin::cuda {
namespace {

using namespace sampling;

constexpr int kResidentBlocks = 4;

// By one thread.
DUNLIN_DEVICE void settle_token(const SamplingPass& pass, const RowRequest& request, TokenId token) {
  pass.progress[own_row()].token = pass.results[own_row()].token = token;
  if (request.next_token != kSampledToken) return;
  pass.last_sampled[request.slot] = token;
  if (request.penalties.any()) pass.marks.row(request.slot)[token].note(true);
}

DUNLIN_KERNEL(kThreads, kResidentBlocks) find_best_token(const SamplingPass pass) {
  constexpr uint32_t kNotFinite = ~0U;  // above the key of any number
  let_next_kernel_start();
  const RowRequest request = pass.requests[own_row()];
  wait_for_earlier_kernels();
  const bool damaged = pass.damaged[request.slot] != 0;
  bool finite = true;
  float raw_maximum = -INFINITY;
  TokenLogprob best{0, -INFINITY};
  for_own_groups(pass, [&](int group) {
    const LaneTokens raw = raw_logits(pass, group);
    const LaneTokens logits = adjusted(pass, request, raw);
    float peak = -INFINITY;
    DUNLIN_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      finite &= fabsf(raw.values[i]) < INFINITY || raw.first + i >= pass.logits.cols;
      raw_maximum = fmaxf(raw_maximum, raw.values[i]);
      if (logits.values[i] > best.logprob) best = {logits.first + i, logits.values[i]};
      peak = fmaxf(peak, logits.values[i]);
    }
    if (!request.draws) return;
    const uint32_t peak_key = warp_max(ordered_key(peak));
    if (lane_index() == 0) pass.peaks.row(own_row())[group] = peak_key;
  });
  const Wide best_key = block_largest(token_key(best.logprob, best.token));
  const Wide raw_key = block_largest(finite && !damaged ? ordered_key(raw_maximum) : kNotFinite);
  RowProgress& progress = pass.progress[own_row()];
  if (thread_index() == 0) {
    atomic_max(&progress.best, best_key);
    atomic_max(&progress.highest_raw, static_cast<uint32_t>(raw_key));
  }
  if (!arrives_last(pass) || thread_index() != 0) return;

  const Wide winner = load_fresh(&progress.best);
  const uint32_t highest_raw = load_fresh(&progress.highest_raw);
  finite = highest_raw != kNotFinite;
  progress = {.finite = finite,
              .raw_maximum = value_of(highest_raw),
              .maximum = logit_of(winner),
              .floor = request.lowest_weight};
  pass.results[own_row()].finite = finite;
  pass.results[own_row()].listed = request.listed;
  if (request.next_token != kSampledToken) {
    settle_token(pass, request, request.next_token);
  } else if (!finite || !request.draws) {
    settle_token(pass, request, finite ? token_of(winner) : 0);
  }
}

// The floor is the weight at which the count or the mass, from the top down, reaches its target. Weights order as their
// bits do, and have only 30, so three histograms find it, a digit each.
constexpr int kFirstShift = 2 * kDigitBits;
constexpr int kThreadDigits = kDigits / kThreads;

struct DigitPass {
  SamplingPass pass;
  Measure measure;
  int shift;
};

// Shared memory has no atomic addition of 64 bits, except as a loop.
struct Histogram {
  DUNLIN_DEVICE void add(uint32_t digit, Wide amount) {
    const auto part = static_cast<uint32_t>(amount);
    const bool carries = atomic_add(&low[digit], part) + part < part;
    const uint32_t rest = static_cast<uint32_t>(amount >> 32) + (carries ? 1 : 0);
    if (rest != 0) atomic_add(&high[digit], rest);
  }

  Exchange exchange;
  uint32_t low[kDigits];
  uint32_t high[kDigits];
};

DUNLIN_DEVICE void choose_digit(const DigitPass& arguments, const RowRequest& request, const RowProgress& before) {
  Wide* histogram = arguments.pass.histograms.row(own_row());
  const int top_digit = kDigits - 1 - thread_index() * kThreadDigits;
  Wide amounts[kThreadDigits];
  Wide own = 0;
  DUNLIN_UNROLL
  for (int i = 0; i < kThreadDigits; ++i) own += amounts[i] = load_fresh(histogram + top_digit - i);
  auto [above, total] = block_sum(own);

  Wide wanted = before.wanted;
  if (arguments.shift == kFirstShift) {
    const auto share = static_cast<Wide>(ceil(request.top_p * static_cast<double>(total)));
    wanted = std::min(total, arguments.measure == Measure::kCount ? Wide{1} * request.top_k : larger(share, 1));
  }
  RowProgress& progress = arguments.pass.progress[own_row()];
  DUNLIN_UNROLL
  for (int i = 0; i < kThreadDigits; above += amounts[i++]) {
    histogram[top_digit - i] = 0;
    if (wanted <= above || wanted > above + amounts[i]) continue;
    const uint32_t digits = before.digits << kDigitBits | (top_digit - i);
    progress.wanted = wanted - above;
    progress.digits = arguments.shift > 0 ? digits : 0;
    if (arguments.shift == 0) progress.floor = float_of(digits);
  }
}

DUNLIN_KERNEL(kThreads, kResidentBlocks) find_floor_digit(const DigitPass arguments) {
  let_next_kernel_start();
  const SamplingPass& pass = arguments.pass;
  const RowRequest request = pass.requests[own_row()];
  Histogram& histogram = *shared_memory<Histogram>();
  for (int digit = thread_index(); digit < kDigits; digit += kThreads) histogram.low[digit] = histogram.high[digit] = 0;
  sync_block();
  wait_for_earlier_kernels();
  const bool counts = arguments.measure == Measure::kCount;
  if (counts ? request.top_k == 0 : request.top_p >= 1) return;

  const RowProgress progress = pass.progress[own_row()];
  const auto tally = [&](int, const LaneTokens& weights) {
    DUNLIN_UNROLL
    for (const float weight : weights.values) {
      const uint32_t digits = bits_of(weight) >> arguments.shift;
      if (weight > 0 && digits >> kDigitBits == progress.digits) {
        histogram.add(digits % kDigits, counts ? 1 : mass_of(weight));
      }
    }
  };
  const float lowest = fmaxf(progress.floor, float_of(progress.digits << (arguments.shift + kDigitBits)));
  for_own_heavy_groups(pass, request, progress, lowest, tally, [](int) {});
  sync_block();
  for (int digit = thread_index(); digit < kDigits; digit += kThreads) {
    const Wide amount = Wide{histogram.high[digit]} << 32 | histogram.low[digit];
    if (amount != 0) atomic_add(pass.histograms.row(own_row()) + digit, amount);
  }
  if (arrives_last(pass)) choose_digit(arguments, request, progress);
}

DUNLIN_DEVICE Wide lane_mass(const LaneTokens& weights) {
  Wide mass = 0;
  DUNLIN_UNROLL
  for (const float weight : weights.values) mass += mass_of(weight);
  return mass;
}

// Leaves in the Exchange the group where the draw falls, and how far into it.
DUNLIN_DEVICE void find_drawn_group(const SamplingPass& pass, double fraction) {
  constexpr int kTogether = 4;
  const Wide* masses = pass.groups.row(own_row());
  const int share = round_up(divide_up(group_count(pass), kThreads), kTogether);
  const int first = thread_index() * share;
  const auto for_own_share = [&](const auto& body) {
    for (int start = first; start < first + share; start += kTogether) {
      Wide loaded[kTogether];
      DUNLIN_UNROLL
      for (int i = 0; i < kTogether; ++i)
        loaded[i] = start + i < group_count(pass) ? load_fresh(masses + start + i) : 0;
      DUNLIN_UNROLL
      for (int i = 0; i < kTogether; ++i) body(start + i, loaded[i]);
    }
  };
  Wide own = 0;
  for_own_share([&](int, Wide mass) { own += mass; });
  const BlockSum sum = block_sum(own);
  // Outside a share or a group this wraps around, to more than any mass.
  Wide left = std::min(static_cast<Wide>(fraction * static_cast<double>(sum.total)), sum.total - 1) - sum.before;
  if (left < own) {
    Exchange& exchange = *shared_memory<Exchange>();
    for_own_share([&](int group, Wide mass) {
      if (left < mass) {
        exchange.group = group;
        exchange.left = left;
      }
      left -= mass;
    });
  }
  sync_block();
}

DUNLIN_KERNEL(kThreads, kResidentBlocks) draw_token(const SamplingPass pass) {
  let_next_kernel_start();
  const RowRequest request = pass.requests[own_row()];
  wait_for_earlier_kernels();
  if (!request.draws) return;
  const RowProgress progress = pass.progress[own_row()];
  Wide* masses = pass.groups.row(own_row());
  const auto weigh = [&](int group, const LaneTokens& weights) {
    const Wide mass = running_sum(lane_mass(weights));
    if (lane_index() == kWarpSize - 1) masses[group] = mass;
  };
  for_own_heavy_groups(pass, request, progress, progress.floor, weigh, [&](int group) { masses[group] = 0; });
  if (!arrives_last(pass) || !progress.finite) return;

  find_drawn_group(pass, request.fraction);
  if (thread_index() >= kWarpSize) return;
  const Exchange& exchange = *shared_memory<Exchange>();
  const LaneTokens weights = kept_weights(pass, request, progress, exchange.group);
  const Wide own = lane_mass(weights);
  Wide left = exchange.left - (running_sum(own) - own);
  if (left >= own) return;
  TokenId token = 0;
  DUNLIN_UNROLL
  for (int i = 0; i < kLaneTokens; left -= mass_of(weights.values[i++])) {
    if (left < mass_of(weights.values[i])) token = weights.first + i;
  }
  settle_token(pass, request, token);
}

// Of the warp's tokens.
DUNLIN_DEVICE Wide best_key_below(const LaneTokens& logits, Wide limit) {
  Wide best = 0;
  DUNLIN_UNROLL
  for (int i = 0; i < kLaneTokens; ++i) {
    const Wide key = token_key(logits.values[i], logits.first + i);
    if (key < limit) best = larger(best, key);
  }
  return warp_largest(best);
}

// Each group offers its best token that is not listed yet.
DUNLIN_DEVICE void list_likeliest(const SamplingPass& pass, int count, float maximum, float normaliser) {
  Wide* offers = pass.groups.row(own_row());
  for (int place = 0; place < count; ++place) {
    Wide best = 0;
    for (int group = thread_index(); group < group_count(pass); group += kThreads) {
      best = larger(best, load_fresh(offers + group));
    }
    best = block_largest(best);
    if (thread_index() < kWarpSize) {
      const int group = token_of(best) / kGroupTokens;
      const Wide next = best_key_below(raw_logits(pass, group), best);
      if (thread_index() == 0) {
        offers[group] = next;
        pass.results[own_row()].top[place] = {token_of(best), logit_of(best) - maximum - normaliser};
      }
    }
    sync_block();
  }
}

DUNLIN_KERNEL(kThreads, kResidentBlocks) score_token(const SamplingPass pass) {
  let_next_kernel_start();
  const int listed = pass.requests[own_row()].listed;
  wait_for_earlier_kernels();
  RowProgress& progress = pass.progress[own_row()];
  if (listed == kNoLogprobs || !progress.finite) return;
  const float maximum = progress.raw_maximum;
  const float own = pass.logits.row(own_row())[progress.token];
  Wide mass = 0;
  Wide above = 0;
  for_own_groups(pass, [&](int group) {
    const LaneTokens logits = raw_logits(pass, group);
    DUNLIN_UNROLL
    for (const float logit : logits.values) {
      mass += mass_of(expf(logit - maximum));
      above += logit > own ? 1 : 0;
    }
    if (listed == 0) return;
    const Wide best = best_key_below(logits, ~Wide{0});
    if (lane_index() == 0) pass.groups.row(own_row())[group] = best;
  });
  mass = block_sum(mass).total;
  above = block_sum(above).total;
  if (thread_index() == 0) {
    atomic_add(&progress.mass, mass);
    atomic_add(&progress.above, static_cast<int>(above));
  }
  if (!arrives_last(pass)) return;

  const float normaliser = logf(static_cast<float>(load_fresh(&progress.mass)) * kNegligibleWeight);
  if (thread_index() == 0) {
    pass.results[own_row()].logprob = own - maximum - normaliser;
    pass.results[own_row()].rank = 1 + load_fresh(&progress.above);
  }
  list_likeliest(pass, listed, maximum, normaliser);
}

}  // namespace

void find_best(Stream& stream, const SamplingPass& pass) { launch(stream, find_best_token, shape_of(pass), pass); }

void raise_floor(Stream& stream, const SamplingPass& pass, Measure measure) {
  for (int shift = kFirstShift; shift >= 0; shift -= kDigitBits) {
    launch(stream, find_floor_digit, shape_of(pass, sizeof(Histogram)), DigitPass{pass, measure, shift});
  }
}

void draw(Stream& stream, const SamplingPass& pass) { launch(stream, draw_token, shape_of(pass), pass); }
void score(Stream& stream, const SamplingPass& pass) { launch(stream, score_token, shape_of(pass), pass); }

}  // namespace dunlin::cuda
