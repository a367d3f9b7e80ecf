#include "backend/cuda/sampling/sampler.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "base/numbers.h"

namespace dunlin::cuda {
namespace {

// Enough to fill the chip twice over.
constexpr int kBlocksPerMultiprocessor = 8;

template <class T>
Rows<T> allocate_rows(Arena& arena, size_t rows, int cols) {
  return {arena.allocate<T>(rows * cols), cols, cols};
}

}  // namespace

Sampler::Sampler(const Chip& chip, const BackendPlan& plan, Arena& arena)
    : multiprocessors_(chip.multiprocessors),
      vocabulary_(plan.vocabulary),
      max_outputs_(plan.vocabulary > 0 ? plan.max_outputs : 0),
      params_(max_outputs_ > 0 ? plan.slots : 0),
      pass_{.progress = arena.zeros<RowProgress>(max_outputs_),
            .histograms = {arena.zeros<Wide>(size_t{kDigits} * max_outputs_), kDigits, kDigits},
            .peaks = allocate_rows<uint32_t>(arena, max_outputs_, divide_up(vocabulary_, kGroupTokens)),
            .groups = allocate_rows<Wide>(arena, max_outputs_, divide_up(vocabulary_, kGroupTokens)),
            .marks = allocate_rows<TokenMark>(arena, params_.size(), round_up(vocabulary_, kStrideMultiple)),
            .biases = allocate_rows<float>(arena, params_.size(), kMaxBiasedTokens)} {}

size_t Sampler::most_mask_bytes() const {
  const size_t row_bytes = round_up(RowMask::words_for(vocabulary_) * sizeof(uint32_t), StepPacket::kTableAlignment);
  return max_outputs_ * row_bytes + most_table_bytes();
}

void Sampler::begin(Stream& stream, std::span<const SlotStart> starts, std::span<const OutputRow> outputs,
                    StepPacket& packet) {
  if (max_outputs_ == 0) return;
  for (const SlotStart& start : starts) {
    params_.at(start.slot) = start.sampling;
    const int reply_length = static_cast<int>(start.tokens.size()) - start.prompt_length;
    if (adjusts_logits(start.sampling, reply_length)) mark_tokens(stream, start, packet);
  }
  requests_.clear();
  for (const OutputRow& output : outputs) requests_.push_back(request_for(output));
  if (std::ssize(requests_) <= max_outputs_) pass_.requests = packet.add(requests_);
}

void Sampler::mark_tokens(Stream& stream, const SlotStart& start, StepPacket& packet) const {
  const SamplingParams& params = start.sampling;
  if (params.logit_bias.size() > kMaxBiasedTokens) throw std::logic_error("a request biases too many tokens");
  std::vector<TokenMark> marks(vocabulary_);
  std::vector<float> biases;
  for (const auto& [token, bias] : params.logit_bias) {
    TokenMark& mark = marks.at(token);
    if (mark.bias == 0) {
      biases.push_back(0);
      mark.bias = biases.size();
    }
    biases[mark.bias - 1] += bias;
  }
  for (const TokenId token : params.stop_tokens) marks.at(token).stops = 1;
  if (Penalties(params).any()) {
    for (int i = 0; i < std::ssize(start.tokens); ++i) marks.at(start.tokens[i]).note(i >= start.prompt_length);
  }

  TokenMark* row = pass_.marks.row(start.slot);
  stream.fill(row, 0, pass_.marks.stride * sizeof(TokenMark));
  for (int token = 0; token < vocabulary_; ++token) {
    if (std::bit_cast<uint32_t>(marks[token]) != 0) packet.change(row + token, marks[token]);
  }
  for (size_t i = 0; i < biases.size(); ++i) packet.change(pass_.biases.row(start.slot) + i, biases[i]);
}

RowRequest Sampler::request_for(const OutputRow& output) const {
  const SamplingParams& params = params_[output.slot];
  const bool known = output.next_token != kSampledToken;
  const int listed = std::min(known ? params.prompt_logprobs : params.logprobs, vocabulary_);
  if (listed > kMaxLogprobs) throw std::logic_error("a request lists too many tokens");
  RowRequest request{.slot = output.slot, .next_token = output.next_token, .listed = listed};
  if (known) return request;
  request.adjusts = adjusts_logits(params, output.reply_length);
  request.bans = bans_stop_tokens(params, output.reply_length);
  request.penalties = Penalties(params);
  if (is_greedy(params)) return request;
  request.draws = true;
  request.inverse_temperature = 1 / params.temperature;
  request.lowest_weight = lowest_weight(params);
  request.top_k = params.top_k < vocabulary_ ? params.top_k : 0;
  request.top_p = params.top_p;
  request.fraction = draw_fraction(params, output.reply_length);
  return request;
}

void Sampler::send_masks(std::span<const RowMask> masks, StepPacket& packet) {
  for (const RowMask& mask : masks) {
    RowRequest& request = requests_.at(mask.row);
    request.mask = packet.add(mask.words);
    request.bans = request.bans && !allows_only_stop_tokens(mask, params_[request.slot], vocabulary_);
  }
  pass_.requests = packet.add(requests_);  // in place of those that went with the step
  packet.send();
}

void Sampler::sample(Stream& stream, FloatRows logits, const int* damaged, TokenId* last_sampled, SampledRow* results) {
  if (max_outputs_ == 0 || std::ssize(requests_) > max_outputs_ || logits.cols != vocabulary_) {
    throw std::logic_error("the logits do not fit the plan");
  }
  if (requests_.empty()) return;
  pass_.logits = logits;
  pass_.rows = static_cast<int>(requests_.size());
  pass_.blocks_per_row = std::clamp(multiprocessors_ * kBlocksPerMultiprocessor / pass_.rows, 1,
                                    divide_up(vocabulary_, kBlockGroups * kGroupTokens));
  pass_.results = results;
  pass_.damaged = damaged;
  pass_.last_sampled = last_sampled;

  const auto any_row = [this](auto needs) { return std::ranges::any_of(requests_, needs); };
  find_best(stream, pass_);
  if (any_row([](const RowRequest& row) { return row.top_k > 0; })) raise_floor(stream, pass_, Measure::kCount);
  if (any_row([](const RowRequest& row) { return row.top_p < 1; })) raise_floor(stream, pass_, Measure::kMass);
  if (any_row(&RowRequest::draws)) draw(stream, pass_);
  if (any_row([](const RowRequest& row) { return row.listed != kNoLogprobs; })) score(stream, pass_);
}

}  // namespace dunlin::cuda
