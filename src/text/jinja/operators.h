#pragma once

#include "text/jinja/value.h"
#include "text/jinja/work.h"

// What the operators of a template do. Each throws an Error where Python raises one.
namespace dunlin::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kIn,
  kNotIn,
};

Value apply(Operator op, const Value& left, const Value& right);
// Pays for it too.
Value apply(Operator op, const Value& left, const Value& right, Work& work);

Value negate(const Value& value);

bool less(const Value& left, const Value& right);

}  // namespace dunlin::jinja
