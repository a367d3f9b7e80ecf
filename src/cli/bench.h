#pragma once

namespace CLI {
class App;
}

namespace dunlin {

// Declares the flags of `dunlin bench`, and runs it once they are parsed.
void add_bench_command(CLI::App& app);

}  // namespace dunlin
