#pragma once

#include <utility>

#include "backend/step.h"
#include "model/decoder.h"

namespace dunlin {

// Runs steps in the order given.
class Executor {
 public:
  virtual ~Executor() = default;

  // How many steps are worth launching before the first is collected.
  virtual int depth() const = 0;
  virtual void launch(const Step& step) = 0;
  virtual StepResult collect() = 0;
};

class DecoderExecutor final : public Executor {
 public:
  explicit DecoderExecutor(Decoder decoder) : decoder_(std::move(decoder)) {}

  int depth() const override { return decoder_.backend().depth(); }
  void launch(const Step& step) override { decoder_.backend().sample(decoder_.forward(step)); }
  StepResult collect() override { return decoder_.backend().finish_step(); }

 private:
  Decoder decoder_;
};

}  // namespace dunlin
