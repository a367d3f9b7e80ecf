#pragma once

#include <string_view>

#include "text/jinja/value.h"

// Reaching into values. What is missing is undefined; reaching into an undefined value is an Error.
namespace dunlin::jinja {

// `object.name`. The name must outlive the rendering.
Value attribute(const Value& object, std::string_view name);

// `object[key]`
Value subscript(const Value& object, const Value& key);

// `object[start:stop:step]`, with none for a part that is left out.
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

// The list of what a loop over the value visits.
Value iterate(const Value& value);

Integer length(const Value& value);

// The pairs of a mapping.
Value items_of(const Dict& dict, List::Kind kind);

}  // namespace dunlin::jinja
