#include "server/request_json.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/json.h"
#include "server/api_error.h"

namespace dunlin {
namespace {

std::string subject(const std::string& field) { return field.empty() ? "The request body" : "`" + field + "`"; }

std::string shortened(std::string_view text, size_t most) {
  return text.size() <= most ? std::string(text) : std::string(text.substr(0, most)) + "...";
}

// The library's own builder has no limits, and searches an ordered object for each key that it adds.
class BoundedBuilder {
 public:
  BoundedBuilder(const std::string& field, LongIntegers long_integers) : field_(field), long_integers_(long_integers) {}

  Json take() { return std::move(open_.front().values.front()); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& text) {
    const bool keeps_text =
        long_integers_ == LongIntegers::kStrings && text.find_first_not_of("-0123456789") == std::string::npos;
    return keeps_text ? add(text) : add(value);
  }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t&) { return false; }
  bool start_array(size_t) { return open(); }
  bool start_object(size_t) { return open(); }
  bool end_array() { return add(close().values); }

  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  // As in Python, a repeated key keeps its first place and its last value.
  bool end_object() {
    Container members = close();
    Json::object_t object;
    object.reserve(members.keys.size());
    std::unordered_map<std::string_view, Json*> placed;
    for (size_t i = 0; i < members.keys.size(); ++i) {
      Json*& place = placed[members.keys[i]];
      if (!place) place = &object.emplace_back(members.keys[i], nullptr).second;
      *place = std::move(members.values[i]);
    }
    return add(std::move(object));
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) {
    const std::string_view what = error.what();
    refuse(field_, "{} is not valid JSON: {}", subject(field_), shortened(what.substr(what.find("] ") + 2), 240));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    if (++values_ > kMaxJsonValues) refuse(field_, "{} has over {} JSON values", subject(field_), kMaxJsonValues);
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (open_.size() > kMaxJsonDepth)
      refuse(field_, "{} is nested over {} levels deep", subject(field_), kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  const std::string& field_;
  LongIntegers long_integers_;
  std::vector<Container> open_{1};
  size_t values_ = 0;
};

// Some clients write every number as a float.
std::optional<int64_t> whole_number(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const double number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

}  // namespace

Json parse_request_json(std::string_view text, const std::string& field, LongIntegers long_integers) {
  BoundedBuilder builder(field, long_integers);
  Json::sax_parse(text, &builder);
  Json value = builder.take();
  if (!value.is_object()) refuse(field, "{} must be a JSON object", subject(field));
  return value;
}

std::string json_quoted(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

Field::Field(const Json* value, std::string path)
    : value_(value && !value->is_null() ? value : nullptr), path_(std::move(path)) {}

bool Field::is_string() const { return value_ && value_->is_string(); }

Field Field::operator[](std::string_view key) const {
  const Json* member = nullptr;
  if (object()) {
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return {member, path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key)};
}

Field Field::item(size_t index) const { return {&(*value_)[index], fmt::format("{}[{}]", path_, index)}; }

const Field& Field::required() const {
  if (!value_) refuse(path_, "`{}` is required", path_);
  return *this;
}

std::optional<bool> Field::boolean() const {
  if (!value_) return std::nullopt;
  if (!value_->is_boolean()) must_be("true or false");
  return value_->get<bool>();
}

std::optional<int64_t> Field::integer(int64_t least, int64_t most) const {
  if (!value_) return std::nullopt;
  const auto number = whole_number(*value_);
  if (!number || *number < least || *number > most) must_be(fmt::format("an integer from {} to {}", least, most));
  return number;
}

std::optional<double> Field::number(double least, double most) const {
  if (!value_) return std::nullopt;
  if (!value_->is_number() || value_->get<double>() < least || value_->get<double>() > most) {
    must_be(std::isinf(most) ? "a number" : fmt::format("a number from {} to {}", least, most));
  }
  return value_->get<double>();
}

std::optional<std::string> Field::string() const {
  if (!value_) return std::nullopt;
  if (!is_string()) must_be("a string");
  return value_->get<std::string>();
}

std::optional<std::string> Field::one_of(std::initializer_list<std::string_view> words) const {
  if (value_ && (!is_string() || std::ranges::find(words, *string()) == words.end())) {
    must_be(fmt::format("one of {}", fmt::join(words, ", ")));
  }
  return string();
}

const Json* Field::object() const {
  if (value_ && !value_->is_object()) must_be("an object");
  return value_;
}

std::vector<Field> Field::items(size_t most) const {
  if (!value_) return {};
  if (!value_->is_array()) must_be("a list");
  if (value_->size() > most) refuse(path_, "`{}` has {} items, over the limit of {}", path_, value_->size(), most);
  std::vector<Field> fields;
  fields.reserve(value_->size());
  for (size_t i = 0; i < value_->size(); ++i) fields.push_back(item(i).required());
  return fields;
}

std::vector<TokenId> Field::token_ids(int vocab_size) const {
  if (!value_) return {};
  if (!value_->is_array()) must_be("a list of token ids");
  std::vector<TokenId> ids;
  ids.reserve(value_->size());
  for (const Json& value : *value_) {
    const int64_t id = whole_number(value).value_or(-1);
    if (id < 0 || id >= vocab_size) item(ids.size()).must_be(fmt::format("a token id from 0 to {}", vocab_size - 1));
    ids.push_back(static_cast<TokenId>(id));
  }
  return ids;
}

void Field::must_be(std::string_view wanted) const {
  std::string found = "null";
  if (value_) found = value_->is_array() ? "a list" : value_->is_object() ? "an object" : shortened(value_->dump(), 60);
  refuse(path_, "`{}` must be {}, not {}", path_, wanted, found);
}

}  // namespace dunlin
