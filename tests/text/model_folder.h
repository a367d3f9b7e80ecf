#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "base/error.h"

namespace dunlin {

// A folder that lives as long as one test.
class ModelFolder {
 public:
  ModelFolder() {
    std::string name = testing::TempDir() + "dunlin_text_XXXXXX";
    path_ = mkdtemp(name.data());
  }
  ~ModelFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  void write(const std::string& name, const std::string& content) const { std::ofstream(path_ / name) << content; }

 private:
  std::filesystem::path path_;
};

inline auto fails_with(const std::string& message) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(message));
}

}  // namespace dunlin
