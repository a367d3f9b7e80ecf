#pragma once

#include <string>

#include "text/jinja/syntax.h"

namespace dunlin::jinja {

// Throws Raised for the template's raise_exception(), and otherwise an Error that starts with the line. Recursion is
// bounded, and so is work, in proportion to the size of the variables.
std::string render(const Program& program, const Dict& variables);

}  // namespace dunlin::jinja
