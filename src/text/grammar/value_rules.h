#pragma once

#include <string>
#include <vector>

#include "text/grammar/ebnf.h"
#include "text/grammar/shapes.h"

// Each function adds the rules for the values of a schema, and returns the expression for one value.
namespace dunlin::grammar {

std::string write_json(Ebnf& ebnf, const std::vector<Shape>& shapes);

// M3's elements, up to and including the marker of the tag that closes their invoke. `schema` is the one by which
// ReplyParser will give them their types. Closing tags of free keys are left for ReplyConstraint to match.
std::string write_m3_arguments(Ebnf& ebnf, const std::vector<Shape>& shapes, const Json& schema,
                               Enforcement enforcement);

}  // namespace dunlin::grammar
