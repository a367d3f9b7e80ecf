#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "engine/request.h"

namespace dunlin {

// Prometheus metrics under vLLM's names. Every method is safe from any thread.
class Metrics {
 public:
  Metrics(const std::string& model_name, const EngineLimits& limits);
  ~Metrics();

  void count_first_token(size_t prompt_tokens, double seconds_since_arrival);
  void count_pause(double seconds);  // between two updates of a choice
  void count_generated(size_t tokens);
  void count_end(std::optional<FinishReason> reason, double seconds_since_arrival);  // no reason: it was cancelled

  std::string exposition(const EngineStats& stats);

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace dunlin
