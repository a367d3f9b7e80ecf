#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "base/token.h"

// Reading JSON that a client sent. Everything here throws an ApiError that names the field at fault.
namespace dunlin {

constexpr size_t kMaxJsonDepth = 128;
constexpr size_t kMaxJsonValues = 8'000'000;

// What an integer past 64 bits becomes. Only a string keeps its digits.
enum class LongIntegers : uint8_t { kFloats, kStrings };

// Linear in the text, however wide its objects are. `field` is empty for a whole body.
Json parse_request_json(std::string_view text, const std::string& field = {},
                        LongIntegers long_integers = LongIntegers::kFloats);

// A JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string json_quoted(std::string_view text);

// One value of a request, which knows where it stands. An absent or null one is unset: its readers return nothing.
class Field {
 public:
  explicit Field(const Json& body) : Field(&body, {}) {}

  explicit operator bool() const { return value_ != nullptr; }
  const Json& json() const { return *value_; }
  const std::string& path() const { return path_; }
  bool is_string() const;

  Field operator[](std::string_view key) const;
  const Field& required() const;

  std::optional<bool> boolean() const;
  std::optional<int64_t> integer(int64_t least, int64_t most) const;
  std::optional<double> number(double least, double most) const;
  std::optional<std::string> string() const;
  std::optional<std::string> one_of(std::initializer_list<std::string_view> words) const;
  const Json* object() const;
  std::vector<Field> items(size_t most) const;
  std::vector<TokenId> token_ids(int vocab_size) const;

  // Refuses the request: "`path` must be <wanted>, not <value>".
  [[noreturn]] void must_be(std::string_view wanted) const;

 private:
  Field(const Json* value, std::string path);
  Field item(size_t index) const;

  const Json* value_;
  std::string path_;
};

}  // namespace dunlin
