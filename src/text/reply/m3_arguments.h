#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/delta_sink.h"
#include "text/reply/m3_value.h"
#include "text/reply/schema.h"

namespace dunlin::reply {

// Writes the elements of one invoke as a JSON object. They must be well formed: balanced, with children or with text.
// Only blank text may come before a first child.
class M3Arguments {
 public:
  M3Arguments(SchemaIndex& schemas, Schema parameters, DeltaSink& sink);

  void open(std::string_view key, DeltaSink& sink);
  void text(std::string_view text, DeltaSink& sink);

  // Closes the innermost element, and last of all the invoke.
  void close(DeltaSink& sink);

 private:
  enum class Form : uint8_t { kChildless, kArray, kObject };

  struct Element {
    std::string key;
    Schema schema;
    Form form = Form::kChildless;
    size_t children = 0;
    std::optional<bool> only_items;  // whether all its children are called `item`, if that is known ahead
  };

  struct Event {
    enum class Kind : uint8_t { kOpen, kText, kClose };
    Kind kind;
    bool only_items = true;
    std::string text;
  };

  std::optional<Form> form_of(const Element& parent, std::string_view first_key) const;
  void start_children(Form form, DeltaSink& sink);
  void defer_open(std::string_view key);
  void replay(Form form, DeltaSink& sink);

  SchemaIndex& schemas_;
  std::vector<Element> open_;
  M3Value value_;  // of the innermost element

  // Without a schema to say, an element is an array if all its children are called `item`. Until that is known, what
  // it contains waits here.
  std::vector<Event> deferred_;
  std::vector<size_t> deferred_open_;
};

}  // namespace dunlin::reply
