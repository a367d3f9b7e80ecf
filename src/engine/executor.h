#pragma once

#include <span>
#include <utility>

#include "backend/row_mask.h"
#include "backend/step.h"
#include "model/decoder.h"

namespace dunlin {

// Runs steps in the order given.
class Executor {
 public:
  virtual ~Executor() = default;

  // How many steps are worth launching before the first is collected.
  virtual int depth() const = 0;
  // Starts a step's forward pass.
  virtual void launch(const Step& step) = 0;
  // Follows each launch, though earlier steps may be collected in between. The masks last only for the call.
  virtual void sample(std::span<const RowMask> masks) = 0;
  // Waits for the oldest step.
  virtual StepResult collect() = 0;
};

class DecoderExecutor final : public Executor {
 public:
  explicit DecoderExecutor(Decoder decoder) : decoder_(std::move(decoder)) {}

  int depth() const override { return decoder_.backend().depth(); }
  void launch(const Step& step) override { logits_ = &decoder_.forward(step); }
  void sample(std::span<const RowMask> masks) override { decoder_.backend().sample(*logits_, masks); }
  StepResult collect() override { return decoder_.backend().finish_step(); }

 private:
  Decoder decoder_;
  Tensor* logits_ = nullptr;
};

}  // namespace dunlin
