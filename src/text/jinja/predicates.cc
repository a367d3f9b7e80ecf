#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

// Jinja's tests, as in `x is string`.
namespace dunlin::jinja {
namespace {

template <bool (*kHolds)(const Value&)>
Value property(const Call& call) {
  call.bind();
  return kHolds(call.self);
}

template <Operator kOperator>
Value comparison(const Call& call) {
  return apply(kOperator, call.self, call.bind("other")[0].value(), *call.work);
}

template <class Type>
bool has_type(const Value& value) {
  return value.is<Type>();
}

template <bool kValue>
bool is_boolean(const Value& value) {
  return value.is<bool>() && value.truthy() == kValue;
}

template <int kRemainder>
bool has_parity(const Value& value) {
  return apply(Operator::kModulo, value, Integer{2}) == Value(Integer{kRemainder});
}

bool is_defined(const Value& value) { return !value.is<Undefined>(); }
bool is_number(const Value& value) { return value.number().has_value(); }
bool is_mapping(const Value& value) { return value.dict() != nullptr; }

// Whatever has a length and subscripts, which an undefined value has.
bool is_sequence(const Value& value) {
  return value.text() || value.is_sequence() || value.dict() || !is_defined(value);
}

bool is_iterable(const Value& value) { return is_sequence(value) || value.list(); }

bool is_callable(const Value& value) {
  return value.is<const Statement*>() || value.is<const Builtin*>() || value.is<UncalledMethod>() || !is_defined(value);
}

Value is_divisible(const Call& call) {
  return !apply(Operator::kModulo, call.self, call.bind("num")[0].value()).truthy();
}

Value is_same(const Call& call) {
  const Value other = call.bind("other")[0].value();
  if (call.self.list() || call.self.dict()) return call.self.list() == other.list() && call.self.dict() == other.dict();
  return is_defined(other) && call.self.type_name() == other.type_name() &&
         apply(Operator::kEqual, call.self, other, *call.work).truthy();
}

constexpr Builtin kTests[] = {
    {"boolean", property<has_type<bool>>},
    {"callable", property<is_callable>},
    {"defined", property<is_defined>},
    {"divisibleby", is_divisible},
    {"even", property<has_parity<0>>},
    {"false", property<is_boolean<false>>},
    {"float", property<has_type<double>>},
    {"in", comparison<Operator::kIn>},
    {"integer", property<has_type<Integer>>},
    {"iterable", property<is_iterable>},
    {"mapping", property<is_mapping>},
    {"none", property<has_type<None>>},
    {"number", property<is_number>},
    {"odd", property<has_parity<1>>},
    {"sameas", is_same},
    {"sequence", property<is_sequence>},
    {"string", property<has_type<Text>>},
    {"true", property<is_boolean<true>>},
    {"undefined", property<has_type<Undefined>>},
    {"==", comparison<Operator::kEqual>},
    {"eq", comparison<Operator::kEqual>},
    {"equalto", comparison<Operator::kEqual>},
    {"!=", comparison<Operator::kNotEqual>},
    {"ne", comparison<Operator::kNotEqual>},
    {"<", comparison<Operator::kLess>},
    {"lt", comparison<Operator::kLess>},
    {"lessthan", comparison<Operator::kLess>},
    {"<=", comparison<Operator::kLessEqual>},
    {"le", comparison<Operator::kLessEqual>},
    {">", comparison<Operator::kGreater>},
    {"gt", comparison<Operator::kGreater>},
    {"greaterthan", comparison<Operator::kGreater>},
    {">=", comparison<Operator::kGreaterEqual>},
    {"ge", comparison<Operator::kGreaterEqual>},
};

}  // namespace

const Builtin* find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace dunlin::jinja
