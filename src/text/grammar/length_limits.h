#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <vector>

#include "text/grammar/pattern.h"

// XGrammar is slow to count anything but a run of one class of characters. So a grammar may leave a string's length
// free, and allow a sign at its start that names the limit. No token has that sign: LengthCounter asks for it.
namespace dunlin::grammar {

constexpr char kLengthSign = '\x02';

// Where a string starts and ends: with the reply, at quotes, or at `>` and kCallSign.
enum class Quoting : uint8_t { kWhole, kJson, kM3 };

struct LengthLimits {
  Quoting quoting = Quoting::kJson;
  std::vector<Count> all;  // with kWhole at most one, which needs no sign
};

inline std::string length_sign(Count length) { return fmt::format("{}{},{};", kLengthSign, length.min, length.max); }

}  // namespace dunlin::grammar
