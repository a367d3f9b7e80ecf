#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dunlin::fuzz {

struct Target {
  std::vector<std::string> seeds;
  std::vector<std::string> words;  // worth inserting

  // The input is in `file` too. True if the parser took it, false if it refused it properly. Anything that is thrown is
  // a fault.
  std::function<bool(std::string_view input, const std::filesystem::path& file)> run;
};

Target reply_target();
Target safetensors_target();
Target template_target();

// Parts an input that has two.
constexpr char kSeparator = '\x1e';

inline std::pair<std::string_view, std::string_view> split_input(std::string_view input) {
  const size_t at = input.find(kSeparator);
  if (at == std::string_view::npos) return {input, {}};
  return {input.substr(0, at), input.substr(at + 1)};
}

// The parts that are not empty.
inline std::vector<std::string> split(std::string_view text, std::string_view separators = " \n") {
  std::vector<std::string> parts;
  for (size_t start = 0, end = 0; (start = text.find_first_not_of(separators, end)) != std::string_view::npos;) {
    end = text.find_first_of(separators, start);
    parts.emplace_back(text.substr(start, end - start));
  }
  return parts;
}

}  // namespace dunlin::fuzz
