#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "engine/executor.h"
#include "engine/request.h"
#include "engine/stepper.h"

namespace dunlin {

// The step loop, on a thread of its own. Requests still open when it is destroyed end with an error.
class Engine final : public Generator {
 public:
  Engine(std::unique_ptr<Executor> executor, const EngineLimits& limits);
  ~Engine() override;

  const EngineLimits& limits() const override { return limits_; }
  RequestId submit(Request request, UpdateSink sink) override;
  void cancel(RequestId id) override;
  EngineStats stats() const override;
  bool healthy() const override;

 private:
  struct Arrival {
    RequestId id;
    Request request;
    UpdateSink sink;
  };

  void run();
  bool receive();
  void advance();
  void end_all(const std::string& reason);

  const EngineLimits limits_;

  // Only the loop's thread touches these.
  Stepper stepper_;
  std::unordered_map<RequestId, UpdateSink> sinks_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Arrival> arrivals_;
  std::vector<RequestId> cancellations_;
  RequestId next_id_ = 1;
  EngineStats stats_;
  bool stopping_ = false;
  std::optional<std::string> ended_;  // why the loop is no longer running

  std::thread thread_;
};

}  // namespace dunlin
