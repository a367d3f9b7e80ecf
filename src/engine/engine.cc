#include "engine/engine.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace dunlin {
namespace {

void check(const Request& request, const EngineLimits& limits) {
  if (request.prompt.empty()) fail("the prompt is empty");
  const auto check_token = [&](TokenId token) {
    if (token < 0 || token >= limits.vocab_size) {
      fail("token id {} is outside the vocabulary of {} tokens", token, limits.vocab_size);
    }
  };
  const SamplingParams& sampling = request.sampling;
  std::ranges::for_each(request.prompt, check_token);
  std::ranges::for_each(sampling.stop_tokens, check_token);
  for (const auto& entry : sampling.logit_bias) check_token(entry.first);
  if (std::max(sampling.logprobs, sampling.prompt_logprobs) > kMaxLogprobs) {
    fail("at most {} log-probabilities can be listed for a token", kMaxLogprobs);
  }
  if (sampling.logit_bias.size() > kMaxBiasedTokens) fail("at most {} tokens can have a bias", kMaxBiasedTokens);
  if (std::ssize(request.prompt) + request.max_tokens > limits.max_model_len) {
    fail("this model's maximum context length is {} tokens, but the prompt has {} and {} more were asked for",
         limits.max_model_len, request.prompt.size(), request.max_tokens);
  }
}

}  // namespace

Engine::Engine(std::unique_ptr<Executor> executor, const EngineLimits& limits)
    : limits_(limits), stepper_(std::move(executor), limits), thread_([this] { run(); }) {}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

RequestId Engine::submit(Request request, UpdateSink sink) {
  check(request, limits_);
  std::unique_lock lock(mutex_);
  const RequestId id = next_id_++;
  if (const std::optional reason = ended_) {
    lock.unlock();
    sink({.finish = FinishReason::kError, .error = *reason});
    return id;
  }
  arrivals_.push_back({id, std::move(request), std::move(sink)});
  wake_.notify_one();
  return id;
}

void Engine::cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (!ended_) cancellations_.push_back(id);
  wake_.notify_one();
}

EngineStats Engine::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.waiting += static_cast<int>(arrivals_.size());
  return stats;
}

bool Engine::healthy() const {
  const std::lock_guard lock(mutex_);
  return !ended_;
}

void Engine::run() {
  try {
    while (receive()) advance();
    end_all("the server is shutting down");
  } catch (const std::exception& error) {
    log::error("The engine failed: {}", error.what());
    end_all(fmt::format("the engine failed: {}", error.what()));
  }
}

bool Engine::receive() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return stopping_ || !stepper_.idle() || !arrivals_.empty() || !cancellations_.empty(); });
  if (stopping_) return false;
  for (Arrival& arrival : std::exchange(arrivals_, {})) {
    sinks_.emplace(arrival.id, std::move(arrival.sink));
    stepper_.add(arrival.id, std::move(arrival.request));
  }
  const std::vector<RequestId> cancelled = std::exchange(cancellations_, {});
  for (const RequestId id : cancelled) stepper_.cancel(id);
  stats_ = stepper_.stats();
  // A sink may call back into the engine when it is destroyed.
  lock.unlock();
  for (const RequestId id : cancelled) sinks_.erase(id);
  return true;
}

void Engine::advance() {
  const auto publish_stats = [this] {
    const std::lock_guard lock(mutex_);
    stats_ = stepper_.stats();
  };
  const std::optional<Step> step = stepper_.plan();
  publish_stats();
  Updates updates = stepper_.run(step);
  publish_stats();
  for (auto& [id, update] : updates) {
    const bool last = update.finish.has_value();
    sinks_.at(id)(std::move(update));
    if (last) sinks_.erase(id);
  }
}

void Engine::end_all(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    ended_ = reason;
    stats_ = {.preemptions = stats_.preemptions};
    for (Arrival& arrival : std::exchange(arrivals_, {})) sinks_.emplace(arrival.id, std::move(arrival.sink));
  }
  for (const auto& [id, sink] : std::exchange(sinks_, {})) sink({.finish = FinishReason::kError, .error = reason});
}

}  // namespace dunlin
