#include "checkpoint/settings.h"

#include "base/json.h"

namespace dunlin {

struct Setting::Document {
  std::string source;
  nlohmann::json root;
};

Setting::Setting(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string path)
    : document_(std::move(document)), value_(value), path_(std::move(path)) {}

Setting Setting::read(const std::filesystem::path& path) {
  const auto document = std::make_shared<Document>(path.string(), read_json_file(path));
  return {document, &document->root, ""};
}

Setting Setting::parse(std::string_view text, std::string source) {
  const auto document = std::make_shared<Document>(std::move(source), nlohmann::json::parse(text, nullptr, false));
  if (!document->root.is_object()) fail("{} is not a JSON object; download the file again", document->source);
  return {document, &document->root, ""};
}

Setting::operator bool() const { return value_ != nullptr && !value_->is_null(); }

Setting Setting::operator[](std::string_view key) const {
  const nlohmann::json* child = nullptr;
  if (*this) {
    if (!is_object()) refuse("it must be an object");
    if (const auto found = value_->find(key); found != value_->end()) child = &*found;
  }
  return {document_, child, path_.empty() ? std::string(key) : (path_ + '.').append(key)};
}

Setting Setting::or_alias(const Setting& other) const {
  if (*this && other && value_->is_primitive() && *value_ != *other.value_) {
    refuse(fmt::format("{} says otherwise, so remove the one that is wrong", other.path_));
  }
  return or_else(other);
}

int64_t Setting::wide_integer(int64_t lowest, int64_t highest) const {
  if (*this && value_->is_number_integer()) {
    const auto value = value_->get<int64_t>();
    const bool wrapped = value < 0 && value_->is_number_unsigned();
    if (!wrapped && value >= lowest && value <= highest) return value;
  }
  refuse(fmt::format("it must be an integer from {} to {}", lowest, highest));
}

double Setting::number(double lowest, double highest) const {
  if (*this && value_->is_number()) {
    const auto value = value_->get<double>();
    if (value >= lowest && value <= highest) return value;
  }
  refuse(fmt::format("it must be a number from {:g} to {:g}", lowest, highest));
}

bool Setting::flag(bool if_absent) const {
  if (!*this) return if_absent;
  if (!value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

const std::string& Setting::text() const {
  if (!*this || !value_->is_string()) refuse("it must be a string");
  return value_->get_ref<const std::string&>();
}

bool Setting::is(std::string_view text) const { return *this && value_->is_string() && this->text() == text; }

bool Setting::is_list() const { return *this && value_->is_array(); }

bool Setting::is_object() const { return *this && value_->is_object(); }

std::vector<Setting> Setting::items() const {
  std::vector<Setting> items;
  if (!*this) return items;
  if (!is_list()) refuse("it must be a list");
  for (const auto& item : *value_) items.push_back({document_, &item, fmt::format("{}[{}]", path_, items.size())});
  return items;
}

std::vector<std::string> Setting::keys() const {
  std::vector<std::string> keys;
  if (!*this) return keys;
  if (!is_object()) refuse("it must be an object");
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) keys.push_back(entry.key());
  return keys;
}

std::string Setting::describe() const {
  std::string value = "missing";
  if (is_list()) {
    value = fmt::format("a list of {}", value_->size());
  } else if (is_object()) {
    value = "an object";
  } else if (value_ != nullptr) {
    value = value_->dump(-1, ' ', true).substr(0, 200);
  }
  return fmt::format("{}: {} is {}", document_->source, printable(path_), value);
}

std::string printable(std::string_view name) {
  const std::string quoted = fmt::format("{:?}", name.substr(0, 300));
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace dunlin
