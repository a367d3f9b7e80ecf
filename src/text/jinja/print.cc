#include "text/jinja/print.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace dunlin::jinja {
namespace {

// fmt and Python agree on the shortest digits, and on when to write an exponent.
std::string float_text(double real) {
  if (std::isnan(real)) return "nan";
  std::string text = fmt::format("{}", real);
  if (text.find_first_of(".ei") == std::string::npos) text += ".0";
  return text;
}

bool is_printable(char32_t character) {
  if (character < 0x80) return character >= ' ' && character < 0x7F;
  const char group = utf8proc_category_string(static_cast<int32_t>(character))[0];
  return group != 'C' && group != 'Z';
}

// Appends a quoted string. `named` lists the control characters that have a letter; `escape` may take any other.
template <class Escape>
void print_quoted(std::string& out, std::string_view text, char quote, std::string_view named, Escape escape) {
  out += quote;
  for (size_t position = 0; position < text.size();) {
    const size_t start = position;
    const char byte = text[start];
    const char32_t character = byte & 0x80 ? next_char(text, position) : text[position++];
    if (byte == quote || byte == '\\') {
      out += {'\\', byte};
    } else if (character < ' ' && named.find(byte) != std::string_view::npos) {
      out += {'\\', "btnvfr"[byte - '\b']};
    } else if (!escape(character)) {
      for (size_t i = start; i < position; ++i) out += text[i];
    }
  }
  out += quote;
  check_text_size(out.size());
}

void print_repr(std::string& out, const Value& value) {
  if (value.is<Undefined>()) return append_text(out, "Undefined");
  if (!value.text()) return print(out, value);
  const std::string_view text = value.text()->view;
  const bool prefers_double = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  print_quoted(out, text, prefers_double ? '"' : '\'', "\t\n\r", [&](uint32_t character) {
    if (is_printable(character)) return false;
    out += character < 0x100     ? fmt::format("\\x{:02x}", character)
           : character < 0x10000 ? fmt::format("\\u{:04x}", character)
                                 : fmt::format("\\U{:08x}", character);
    return true;
  });
}

void print_list(std::string& out, const List& list) {
  const bool is_tuple = list.kind == List::Kind::kTuple;
  out += is_tuple ? '(' : '[';
  for (const Value& item : list.items) {
    if (&item != list.items.data()) out += ", ";
    print_repr(out, item);
  }
  out += !is_tuple ? "]" : list.items.size() == 1 ? ",)" : ")";
}

void print_dict(std::string& out, const Dict& dict) {
  out += '{';
  for (const auto& entry : dict.entries()) {
    if (&entry != dict.entries().data()) out += ", ";
    print_repr(out, entry.first);
    out += ": ";
    print_repr(out, entry.second);
  }
  out += '}';
}

class JsonWriter {
 public:
  JsonWriter(std::string& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value) {
    if (value.text()) return write_string(value.text()->view);
    if (value.is_sequence()) {
      return write_members("[]", value.list()->items, [&](const Value& item) { write(item); });
    }
    if (value.dict()) return write_dict(*value.dict());
    append_text(out_, scalar_text(value));
  }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.truthy() ? "true" : "false";
    if (value.is<Integer>()) return fmt::format("{}", *value.integer());
    if (!value.is<double>()) value.reject("a value that JSON can hold");
    const double real = *value.number();
    if (std::isnan(real)) return "NaN";
    return std::isfinite(real) ? float_text(real) : real > 0 ? "Infinity" : "-Infinity";
  }

  void write_string(std::string_view text) {
    print_quoted(out_, text, '"', "\b\t\n\f\r", [&](uint32_t character) {
      if (character >= ' ' && (character < 0x7F || !style_.ensure_ascii)) return false;
      out_ += character < 0x10000
                  ? fmt::format("\\u{:04x}", character)
                  : fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (character >> 10), 0xDC00 + (character & 0x3FF));
      return true;
    });
  }

  void write_dict(const Dict& dict) {
    std::vector<const std::pair<Value, Value>*> entries;
    for (const auto& entry : dict.entries()) entries.push_back(&entry);
    if (style_.sort_keys) {
      std::ranges::stable_sort(entries, [](const auto* a, const auto* b) { return less(a->first, b->first); });
    }
    write_members("{}", entries, [&](const auto* entry) {
      const Value& key = entry->first;
      write_string(key.text() ? key.text()->view : std::string_view(scalar_text(key)));
      append_text(out_, style_.key_separator);
      write(entry->second);
    });
  }

  template <class Members, class WriteMember>
  void write_members(std::string_view brackets, const Members& members, WriteMember write_member) {
    if (members.empty()) return append_text(out_, brackets);
    out_ += brackets[0];
    ++level_;
    for (const auto& member : members) {
      if (&member != members.data()) append_text(out_, style_.item_separator);
      start_line();
      write_member(member);
    }
    --level_;
    start_line();
    out_ += brackets[1];
  }

  void start_line() {
    if (!style_.indent) return;
    out_ += '\n';
    for (int i = 0; i < level_; ++i) append_text(out_, *style_.indent);
  }

  std::string& out_;
  const JsonStyle& style_;
  int level_ = 0;
};

}  // namespace

void print(std::string& out, const Value& value) {
  if (value.text()) return append_text(out, value.text()->view);
  if (value.is<Undefined>()) return;
  if (value.is<None>()) return append_text(out, "None");
  if (value.is<bool>()) return append_text(out, value.truthy() ? "True" : "False");
  if (value.is<Integer>()) return append_text(out, fmt::format("{}", *value.integer()));
  if (value.is<double>()) return append_text(out, float_text(*value.number()));
  if (value.is_sequence()) return print_list(out, *value.list());
  if (!value.dict()) value.reject("a value that can be printed");
  print_dict(out, *value.dict());
}

Text to_text(const Value& value) {
  if (value.text()) return *value.text();
  std::string text;
  print(text, value);
  return *Value(std::move(text)).text();
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string out;
  JsonWriter(out, style).write(value);
  return out;
}

}  // namespace dunlin::jinja
