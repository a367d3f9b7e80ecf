#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace dunlin::jinja {

// Throws an Error that starts with the line, for a template that is wrong or that uses what is not supported.
Program parse(std::string_view source);

}  // namespace dunlin::jinja
