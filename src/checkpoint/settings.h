#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json_fwd.h"

namespace dunlin {

// A value in a JSON settings file, or the place where one could be. Null counts as absent. Each accessor refuses a
// value that is absent, of another type or out of range, and names the file and the key.
class Setting {
 public:
  static Setting read(const std::filesystem::path& path);
  static Setting parse(std::string_view text, std::string source);

  explicit operator bool() const;
  Setting operator[](std::string_view key) const;
  // This setting, or `other` if only that one is present.
  Setting or_else(const Setting& other) const { return *this || !other ? *this : other; }
  // As or_else, for two spellings of one setting, which must agree.
  Setting or_alias(const Setting& other) const;

  int64_t wide_integer(int64_t lowest, int64_t highest) const;
  int integer(int lowest, int highest) const { return static_cast<int>(wide_integer(lowest, highest)); }
  double number(double lowest, double highest) const;
  bool flag(bool if_absent) const;
  const std::string& text() const;
  bool is(std::string_view text) const;
  bool is_list() const;
  bool is_object() const;
  std::vector<Setting> items() const;     // none if absent
  std::vector<std::string> keys() const;  // none if absent
  const std::string& path() const { return path_; }

  // "config.json: KEY is VALUE"
  std::string describe() const;
  [[noreturn]] void refuse(std::string_view why) const { fail("{}; {}", describe(), why); }

 private:
  struct Document;
  Setting(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string path);

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string path_;
};

// A name from a file, cut short and with its control characters escaped.
std::string printable(std::string_view name);

}  // namespace dunlin
