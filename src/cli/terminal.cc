#include "cli/terminal.h"

#include <histedit.h>
#include <langinfo.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <cstdlib>
#include <iostream>

#include "base/error.h"
#include "base/files.h"

namespace dunlin {

struct LineReader::Editor {
  std::unique_ptr<History, decltype(&history_end)> past{history_init(), history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> line{el_init("dunlin", stdin, stdout, stderr), el_end};
  HistEvent event{};

  Editor() {
    if (!past || !line) fail("Cannot set up line editing on this terminal");
    history(past.get(), &event, H_SETSIZE, 1000);
    el_set(line.get(), EL_HIST, history, past.get());
    el_set(line.get(), EL_EDITOR, "emacs");
    el_set(line.get(), EL_SIGNAL, 1);
    el_set(line.get(), EL_PROMPT, +[](EditLine*) { return "> "; });
  }

  std::optional<std::string> read() {
    int size = 0;
    const char* text = el_gets(line.get(), &size);
    if (!text) {
      const bool interrupted = size < 0 && errno == EINTR;
      std::cout << '\n' << std::flush;
      return interrupted ? std::optional<std::string>("") : std::nullopt;
    }
    if (size > 1) history(past.get(), &event, H_ENTER, text);
    return text;
  }
};

LineReader::LineReader() {
  if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return;
  // The model reads UTF-8, and in any other locale the editor would drop or recode what is typed.
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
  // The empty entry is where ncurses was installed, which a packaged program has left.
  setenv("TERMINFO_DIRS", (":" + beside_program("../share/terminfo").string()).c_str(), 0);
  editor_ = std::make_unique<Editor>();
}

LineReader::~LineReader() = default;

std::optional<std::string> LineReader::read() {
  std::optional<std::string> line = editor_ ? editor_->read() : "";
  if (!line || (!editor_ && !std::getline(std::cin, *line))) return std::nullopt;
  if (line->starts_with("\xEF\xBB\xBF")) line->erase(0, 3);
  line->erase(line->find_last_not_of(" \t\r\n") + 1);
  return line;
}

std::string without_controls(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte == 0xC2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xA0) {
      ++i;  // U+0080 to U+009F
    } else if (byte == '\n' || byte == '\t' || (byte >= ' ' && byte != 0x7F)) {
      shown += text[i];
    }
  }
  return shown;
}

std::string faint(const std::string& text) {
  static const bool is_styled = isatty(STDERR_FILENO) && std::getenv("NO_COLOR") == nullptr;
  return is_styled ? "\x1b[2m" + text + "\x1b[0m" : text;
}

}  // namespace dunlin
