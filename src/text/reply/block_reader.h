#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "text/reply/delta_sink.h"

namespace dunlin {
struct Tool;
}

namespace dunlin::reply {

// How deeply a call's arguments may nest, their own object included.
constexpr size_t kMaxArgumentDepth = 64;

// How much white space may come between a marker and what makes it the start of a block.
constexpr size_t kMaxOpeningBlanks = 32;

// Reads the tool blocks of one reply, in one markup.
class BlockReader {
 public:
  enum class Opening : uint8_t { kUndecided, kBlock, kText, kStray };

  virtual ~BlockReader() = default;

  // What every block starts with.
  virtual std::string_view marker() const = 0;

  // What a marker outside a block is, given the text that follows it.
  virtual Opening opening(std::string_view after, bool in_reasoning) const = 0;

  // Takes what it can from the front of `text`, which follows a marker. True once the block has closed. If `last`, no
  // more text will come.
  virtual bool read(std::string_view& text, bool last, DeltaSink& sink) = 0;

  // The reply has ended inside a block.
  virtual void cut(DeltaSink& sink) = 0;
};

// `tools` may be null.
std::unique_ptr<BlockReader> make_m3_reader(std::shared_ptr<const std::vector<Tool>> tools);
std::unique_ptr<BlockReader> make_qwen3_reader();

}  // namespace dunlin::reply
