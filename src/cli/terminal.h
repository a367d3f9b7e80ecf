#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace dunlin {

// Lines from stdin: edited, with history, on a terminal, and as they come from a pipe.
class LineReader {
 public:
  LineReader();
  ~LineReader();

  bool is_interactive() const { return editor_ != nullptr; }

  // Nothing at the end of input. A signal that interrupts the typing gives an empty line.
  std::optional<std::string> read();

 private:
  struct Editor;
  std::unique_ptr<Editor> editor_;
};

// UTF-8 text less the control characters that a terminal would act on. Tabs and line feeds stay.
std::string without_controls(std::string_view text);

// Dimmed, if stderr is a terminal and NO_COLOR is not set.
std::string faint(const std::string& text);

}  // namespace dunlin
