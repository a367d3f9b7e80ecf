#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/print.h"
#include "text/jinja/python_strings.h"

namespace dunlin::jinja {
namespace {

[[noreturn]] void reject_operands(std::string_view verb, const Value& left, const Value& right) {
  for (const Value* operand : {&left, &right}) {
    if (operand->is<Undefined>()) operand->reject("a defined value");
  }
  fail("cannot {} {} and {}", verb, left.type_name(), right.type_name());
}

// Appends in place where `left` ends its buffer, which no other view can notice. So building a text by repeated
// addition is linear.
Text concatenate(const Text& left, std::string_view right) {
  const size_t size = left.view.size() + right.size();
  check_text_size(size);
  std::string* buffer = left.owner.get();
  if (buffer && left.view.end() == std::string_view(*buffer).end() &&
      right.size() <= buffer->capacity() - buffer->size()) {
    buffer->append(right);
    return {std::string_view(*buffer).substr(buffer->size() - size), left.owner};
  }
  std::string joined;
  joined.reserve(size + size / 2);
  joined.append(left.view).append(right);
  return *Value(std::move(joined)).text();
}

Text add_texts(const Text& left, const Text& right) {
  if (!left.safe && !right.safe) return concatenate(left, right.view);
  const auto escaped = [](const Text& text) { return text.safe ? text : to_text(escape_html(text.view)); };
  Text sum = concatenate(escaped(left), escaped(right).view);
  sum.safe = true;
  return sum;
}

bool are_like_sequences(const Value& left, const Value& right) {
  return left.is_sequence() && right.is_sequence() && left.list()->kind == right.list()->kind;
}

Value repeat(const Value& value, Integer count) {
  const auto times = static_cast<size_t>(std::clamp<Integer>(count, 0, kMaxTextBytes + 1));
  if (const Text* text = value.text()) {
    const size_t size = times * text->view.size();
    check_text_size(size);
    std::string out;
    while (out.size() < size) out += text->view;
    return out;
  }
  const std::vector<Value>& items = value.list()->items;
  List list(value.list()->kind);
  for (size_t i = 0; i < times * items.size(); ++i) list.append(items[i % items.size()]);
  return list;
}

// The limit keeps every sum of two integers within the type.
Integer checked(Integer value, bool overflowed = false) {
  constexpr Integer kLimit = Integer{1} << 120;
  if (overflowed || value > kLimit || value < -kLimit) fail("an integer is too large");
  return value;
}

Integer multiply(Integer left, Integer right) {
  Integer product = 0;
  const bool overflowed = __builtin_mul_overflow(left, right, &product);
  return checked(product, overflowed);
}

Integer power(Integer base, Integer exponent) {
  if (exponent == 0) return 1;
  const Integer root = power(base, exponent / 2);
  return multiply(multiply(root, root), exponent % 2 ? base : 1);
}

// Python's remainder has the sign of the divisor.
template <class Number>
Number with_sign_of(Number divisor, Number remainder) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

Value integer_arithmetic(Operator op, Integer left, Integer right) {
  if (op == Operator::kAdd) return checked(left + right);
  if (op == Operator::kSubtract) return checked(left - right);
  if (op == Operator::kMultiply) return multiply(left, right);
  if (op == Operator::kPower) return power(left, right);
  const Integer remainder = with_sign_of(right, left % right);
  return op == Operator::kModulo ? remainder : (left - remainder) / right;
}

double float_arithmetic(Operator op, double left, double right) {
  if (op == Operator::kAdd) return left + right;
  if (op == Operator::kSubtract) return left - right;
  if (op == Operator::kMultiply) return left * right;
  if (op == Operator::kDivide) return left / right;
  if (op == Operator::kPower) return std::pow(left, right);
  const double remainder = with_sign_of(right, std::fmod(left, right));
  if (op == Operator::kModulo) return std::copysign(remainder, right);
  return std::copysign(std::round((left - remainder) / right), left / right);
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  if (op == Operator::kModulo && left.text()) fail("formatting a string with % is not supported");
  if (!left.number() || !right.number()) reject_operands(op == Operator::kAdd ? "add" : "calculate with", left, right);
  const bool divides = op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  const bool inverts = op == Operator::kPower && *right.number() < 0;
  if ((divides && !right.truthy()) || (inverts && !left.truthy())) fail("division by zero");
  if (left.integer() && right.integer() && op != Operator::kDivide && !inverts) {
    return integer_arithmetic(op, *left.integer(), *right.integer());
  }
  return float_arithmetic(op, *left.number(), *right.number());
}

Value add(const Value& left, const Value& right) {
  if (left.text() && right.text()) return add_texts(*left.text(), *right.text());
  if (!are_like_sequences(left, right)) return arithmetic(Operator::kAdd, left, right);
  List sum = *left.list();
  for (const Value& item : right.list()->items) sum.append(item);
  return sum;
}

bool contains(const Value& container, const Value& item) {
  if (container.text()) return find_text(container.text()->view, item.require_text().view) != std::string_view::npos;
  if (container.dict()) {
    if (item.dict() || (item.list() && item.list()->kind == List::Kind::kList)) item.reject("a key");
    return container.dict()->find(item) != nullptr;
  }
  const Value all = iterate(container);
  return std::ranges::any_of(all.list()->items, [&](const Value& member) { return member == item; });
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kAdd:
      return add(left, right);
    case Operator::kConcatenate:
      return concatenate(to_text(left), to_text(right).view);
    case Operator::kMultiply:
      if ((left.text() || left.is_sequence()) && right.integer()) return repeat(left, *right.integer());
      if ((right.text() || right.is_sequence()) && left.integer()) return repeat(right, *left.integer());
      return arithmetic(op, left, right);
    case Operator::kEqual:
      return left == right;
    case Operator::kNotEqual:
      return left != right;
    case Operator::kLess:
      return less(left, right);
    case Operator::kLessEqual:
      return less(left, right) || left == right;
    case Operator::kGreater:
      return less(right, left);
    case Operator::kGreaterEqual:
      return less(right, left) || left == right;
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

Value apply(Operator op, const Value& left, const Value& right, Work& work) {
  Value result = apply(op, left, right);
  if (op == Operator::kIn || op == Operator::kNotIn) {
    work.spend(right.dict() ? left.weight() : right.weight());
  } else if (result.is<bool>()) {
    work.spend(std::min(left.weight(), right.weight()));
  } else {
    const bool grew_in_place = result.text() && left.text() && result.text()->owner == left.text()->owner;
    work.spend((grew_in_place ? right : result).own_weight());
  }
  return result;
}

Value negate(const Value& value) {
  if (!value.number()) value.reject("a number");
  return value.integer() ? Value(-*value.integer()) : Value(-*value.number());
}

bool less(const Value& left, const Value& right) {
  // UTF-8 sorts as code points do.
  if (left.text() && right.text()) return left.text()->view < right.text()->view;
  if (left.integer() && right.integer()) return *left.integer() < *right.integer();
  if (left.number() && right.number()) return *left.number() < *right.number();
  if (!are_like_sequences(left, right)) reject_operands("compare", left, right);
  const std::vector<Value>&a = left.list()->items, &b = right.list()->items;
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  return in_b != b.end() && (in_a == a.end() || less(*in_a, *in_b));
}

}  // namespace dunlin::jinja
