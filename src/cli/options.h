#pragma once

namespace CLI {
class App;
}

// Each declares a command's flags, and runs the command once they are parsed.
namespace dunlin {

void add_serve_command(CLI::App& app);
void add_chat_command(CLI::App& app);
void add_selftest_command(CLI::App& app);

}  // namespace dunlin
