#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <string>
#include <vector>

#include "base/log.h"
#include "cli/bench.h"
#include "cli/options.h"

namespace {

// As in vLLM, a flag's name may have underscores for dashes. CLI11 wants the last argument first.
std::vector<std::string> read_arguments(int argc, char** argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  for (std::string& argument : arguments) {
    if (argument.starts_with("--")) std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  std::ranges::reverse(arguments);
  return arguments;
}

int run(int argc, char** argv) {
  CLI::App app("Serves MiniMax-M3, and measures how well any server does.", "dunlin");
  app.set_version_flag("--version", "dunlin " DUNLIN_VERSION);
  app.require_subcommand(0, 1);
  dunlin::add_serve_command(app);
  dunlin::add_chat_command(app);
  dunlin::add_bench_command(app);
  dunlin::add_selftest_command(app);
  try {
    app.parse(read_arguments(argc, argv));
    if (app.get_subcommands().empty()) throw CLI::CallForHelp();
  } catch (const CLI::RuntimeError& failure) {
    return failure.get_exit_code();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    dunlin::log::write(dunlin::log::Level::kError, error.what());
    return 1;
  }
}
