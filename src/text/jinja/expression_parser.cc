#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/builtins.h"

namespace dunlin::jinja {
namespace {

using Kind = Expression::Kind;

constexpr int kMaxNesting = 100;
constexpr int kMaxExpressionDepth = 500;  // a chain of operators is as deep as it is long

struct Spelling {
  std::string_view symbol;
  Operator op;
  int level;  // higher binds more tightly
};

constexpr int kComparisonLevel = 0, kTightestLevel = 4;
constexpr Spelling kSpellings[] = {
    {"==", Operator::kEqual, 0},       {"!=", Operator::kNotEqual, 0}, {"<", Operator::kLess, 0},
    {"<=", Operator::kLessEqual, 0},   {">", Operator::kGreater, 0},   {">=", Operator::kGreaterEqual, 0},
    {"in", Operator::kIn, 0},          {"+", Operator::kAdd, 1},       {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},  {"*", Operator::kMultiply, 3},  {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},    {"**", Operator::kPower, 4}};

std::optional<Operator> accept_operator(ExpressionParser& parser, int level) {
  if (level == kComparisonLevel && parser.at("in", 1) && parser.accept("not")) {
    parser.expect("in");
    return Operator::kNotIn;
  }
  for (const Spelling& spelling : kSpellings) {
    if (spelling.level == level && parser.accept(spelling.symbol)) return spelling.op;
  }
  return std::nullopt;
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser.nesting_ > kMaxNesting) fail_at(parser.peek().line, "nesting deeper than {} levels", kMaxNesting);
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::take(Token::Kind kind, std::string_view wanted) {
  if (peek().kind != kind) unexpected(wanted);
  return tokens_[position_++];
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  ++position_;
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(fmt::format("\"{}\"", word));
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  const Token& found = peek();
  fail_at(found.line, "expected {}, but found {}", wanted,
          found.kind == Token::Kind::kClose ? "the end of the tag" : fmt::format("{:?}", found.text));
}

template <class ParseItem>
void ExpressionParser::separated(std::string_view closer, ParseItem parse_item) {
  while (!accept(closer)) {
    parse_item();
    if (!accept(",")) return expect(closer);
  }
}

std::string_view ExpressionParser::keep(std::string_view content) { return program_.texts.emplace_back(content); }

std::string_view ExpressionParser::name() { return keep(take(Token::Kind::kName, "a name").text); }

Expression* ExpressionParser::node(Kind kind, Expressions operands) {
  Expression& made = program_.expressions.emplace_back(kind, std::move(operands), tokens_[position_ - 1].line);
  for (const Expression* part : made.operands) made.depth = std::max(made.depth, part->depth + 1);
  if (made.depth > kMaxExpressionDepth) fail_at(made.line, "an expression is more than {} deep", kMaxExpressionDepth);
  return &made;
}

const Expression* ExpressionParser::constant(Value value) {
  Expression* made = node(Kind::kConstant);
  made->constant = std::move(value);
  return made;
}

const Expression* ExpressionParser::text(std::string_view content) { return constant(borrowed(keep(content))); }

const Expression* ExpressionParser::variable() {
  const std::string_view spelling = name();
  Expression* made = node(Kind::kVariable);
  made->name = spelling;
  made->symbol = program_.symbols.try_emplace(spelling, program_.symbols.size()).first->second;
  return made;
}

const Expression* ExpressionParser::target() {
  const Nesting nesting(*this);
  if (accept("(")) {
    const Expression* inner = tuple(&ExpressionParser::target);
    expect(")");
    return inner;
  }
  const Expression* assigned = variable();
  if (!accept(".")) return assigned;
  Expression* made = node(Kind::kAttribute, {assigned});
  made->name = name();
  return made;
}

const Expression* ExpressionParser::binary(Operator op, const Expression* left, const Expression* right) {
  Expression* made = node(Kind::kBinary, {left, right});
  made->op = op;
  return made;
}

const Expression* ExpressionParser::tuple(const Expression* (ExpressionParser::*item)()) {
  Expressions items{(this->*item)()};
  if (!at(",")) return items[0];
  while (accept(",") && !at(")") && peek().kind != Token::Kind::kClose) items.push_back((this->*item)());
  return node(Kind::kTuple, std::move(items));
}

const Expression* ExpressionParser::expression() {
  const Nesting nesting(*this);
  const Expression* value = disjunction();
  while (accept("if")) {
    const Expression* condition = disjunction();
    value = node(Kind::kConditional, {value, condition, accept("else") ? expression() : constant({})});
  }
  return value;
}

const Expression* ExpressionParser::disjunction() {
  const Expression* left = conjunction();
  while (accept("or")) left = node(Kind::kOr, {left, conjunction()});
  return left;
}

const Expression* ExpressionParser::conjunction() {
  const Expression* left = negation();
  while (accept("and")) left = node(Kind::kAnd, {left, negation()});
  return left;
}

const Expression* ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return node(Kind::kNot, {negation()});
}

// `a < b < c` is `a < b and b < c`.
const Expression* ExpressionParser::comparison() {
  const Expression* left = arithmetic(kComparisonLevel + 1);
  const Expression* chain = nullptr;
  while (const auto op = accept_operator(*this, kComparisonLevel)) {
    const Expression* right = arithmetic(kComparisonLevel + 1);
    const Expression* link = binary(*op, std::exchange(left, right), right);
    chain = chain ? node(Kind::kAnd, {chain, link}) : link;
  }
  return chain ? chain : left;
}

const Expression* ExpressionParser::arithmetic(int level) {
  if (level > kTightestLevel) return operand();
  const Expression* left = arithmetic(level + 1);
  while (const auto op = accept_operator(*this, level)) left = binary(*op, left, arithmetic(level + 1));
  return left;
}

const Expression* ExpressionParser::operand() {
  const Expression* subject = signed_operand();
  while (true) {
    if (accept("|")) {
      subject = filter(subject);
    } else if (accept("is")) {
      subject = test(subject);
    } else {
      return subject;
    }
  }
}

const Expression* ExpressionParser::signed_operand() {
  const bool is_plus = accept("+");
  if (!is_plus && !accept("-")) return postfix(primary());
  const Nesting nesting(*this);
  const Expression* negated = node(Kind::kNegate, {signed_operand()});
  return is_plus ? node(Kind::kNegate, {negated}) : negated;
}

const Expression* ExpressionParser::number() {
  const Token& token = tokens_[position_++];
  const auto parse = [&](auto value) {
    const std::string_view digits = token.text;
    if (std::from_chars(digits.begin(), digits.end(), value).ec != std::errc()) {
      fail_at(token.line, "the number {} is too large", digits);
    }
    return value;
  };
  return constant(token.kind == Token::Kind::kFloat ? Value(parse(0.0)) : Value(Integer{parse(uint64_t{0})}));
}

const Expression* ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(None{});
  if (peek().kind == Token::Kind::kName) return variable();
  if (peek().kind == Token::Kind::kInteger || peek().kind == Token::Kind::kFloat) return number();
  if (peek().kind == Token::Kind::kString) {
    std::string joined;
    while (peek().kind == Token::Kind::kString) joined += tokens_[position_++].text;
    return text(joined);
  }
  if (accept("(")) {
    const Expression* inner = at(")") ? node(Kind::kTuple) : tuple();
    expect(")");
    return inner;
  }
  Expressions items;
  if (accept("[")) {
    separated("]", [&] { items.push_back(expression()); });
    return node(Kind::kList, std::move(items));
  }
  if (!accept("{")) unexpected("an expression");
  separated("}", [&] {
    items.push_back(expression());
    expect(":");
    items.push_back(expression());
  });
  return node(Kind::kDict, std::move(items));
}

const Expression* ExpressionParser::postfix(const Expression* object) {
  while (true) {
    if (accept(".")) {
      object = member(object);
    } else if (accept("[")) {
      object = subscript(object);
    } else if (at("(")) {
      object = call(Kind::kCall, object);
    } else {
      return object;
    }
  }
}

const Expression* ExpressionParser::member(const Expression* object) {
  if (peek().kind == Token::Kind::kInteger) return node(Kind::kSubscript, {object, number()});
  const std::string_view spelling = name();
  if (at("(") && !is_known_method(spelling)) fail_at(peek().line, "the method {}() is not supported", spelling);
  Expression* made = at("(") ? call(Kind::kMethod, object) : node(Kind::kAttribute, {object});
  made->name = spelling;
  return made;
}

const Expression* ExpressionParser::subscript(const Expression* object) {
  const auto bound = [&] { return at(":") || at("]") ? constant(None{}) : expression(); };
  Expressions operands{object, at(":") ? bound() : expression()};
  const bool is_slice = accept(":");
  if (is_slice) {
    operands.push_back(bound());
    operands.push_back(accept(":") ? bound() : constant(None{}));
  }
  expect("]");
  return node(is_slice ? Kind::kSlice : Kind::kSubscript, std::move(operands));
}

// The arguments may be left out with their brackets.
Expression* ExpressionParser::call(Kind kind, const Expression* first) {
  Expressions operands{first};
  std::vector<std::string_view> keywords;
  if (accept("(")) {
    separated(")", [&] {
      if (at("=", 1) || !keywords.empty()) {
        keywords.push_back(name());
        expect("=");
      }
      operands.push_back(expression());
    });
  }
  Expression* made = node(kind, std::move(operands));
  made->keywords = std::move(keywords);
  return made;
}

const Expression* ExpressionParser::filter(const Expression* subject) {
  const Token& token = take(Token::Kind::kName, "the name of a filter");
  Expression* made = call(Kind::kFilter, subject);
  made->builtin = find_filter(token.text);
  if (!made->builtin) fail_at(token.line, "the filter '{}' is not supported", token.text);
  return made;
}

const Expression* ExpressionParser::test(const Expression* subject) {
  const bool is_negated = accept("not");
  const Token& token = take(Token::Kind::kName, "the name of a test");
  // One argument needs no brackets, as in `x is divisibleby 3`.
  const bool has_bare_argument = peek().kind == Token::Kind::kSymbol
                                     ? at("[") || at("{")
                                     : peek().kind != Token::Kind::kClose && !at("else") && !at("or") && !at("and");
  Expression* made = has_bare_argument ? node(Kind::kTest, {subject, postfix(primary())}) : call(Kind::kTest, subject);
  made->builtin = find_test(token.text);
  if (!made->builtin) fail_at(token.line, "the test '{}' is not supported", token.text);
  return is_negated ? node(Kind::kNot, {made}) : made;
}

}  // namespace dunlin::jinja
