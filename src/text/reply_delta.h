#pragma once

#include <cstdint>
#include <string>

namespace dunlin {

// The next piece of a parsed reply. A call is a kCallStart, any kArguments, and then a kCallEnd or a kCallDropped, with
// nothing else between them. A kCallDropped also comes alone, for markup that never got as far as a name.
struct ReplyDelta {
  enum class Kind : uint8_t {
    kReasoning,
    kContent,
    kCallStart,    // the text is the tool's name
    kArguments,    // a piece of a JSON object, whose closing brace comes only with the kCallEnd
    kCallEnd,      // no text
    kCallDropped,  // the text says why. The arguments so far are not valid JSON
  };

  Kind kind;
  std::string text;  // valid UTF-8; never empty in reasoning, content or arguments

  bool operator==(const ReplyDelta&) const = default;
};

}  // namespace dunlin
