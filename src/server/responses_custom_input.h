#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace dunlin {

// A custom tool takes plain text. The model sees a function with this one string parameter.
constexpr const char* kCustomParameter = "input";

// Takes that text back out of a call's JSON arguments as they arrive, in linear time.
class CustomInput {
 public:
  // The text that the next piece releases.
  std::string push(std::string_view arguments);

  // The rest, once the arguments are whole. Without the parameter it is all the JSON, which the tool will report.
  std::string finish() const;

 private:
  enum class Phase { kOpening, kInside, kClosed, kUnexpected };

  void match_opening();
  std::string decode_string();

  std::string arguments_;
  size_t position_ = 0;  // all before it has been dealt with
  size_t matched_ = 0;   // bytes of the opening
  Phase phase_ = Phase::kOpening;
};

}  // namespace dunlin
