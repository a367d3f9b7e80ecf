#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace dunlin::jinja {

// Walks over a template's tokens, and parses the expressions among them into a Program.
class ExpressionParser {
 public:
  ExpressionParser(std::vector<Token> tokens, Program& program) : tokens_(std::move(tokens)), program_(program) {}

  // Counts one level of the parser's recursion while it lives.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --parser_.nesting_; }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;

   private:
    ExpressionParser& parser_;
  };

  const Token& peek(size_t ahead = 0) const;
  const Token& take(Token::Kind kind, std::string_view wanted);

  // A word is a name or a symbol.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);

  const Expression* expression();
  const Expression* disjunction();  // an expression without an inline if

  // One item, or with commas a tuple of them.
  const Expression* tuple(const Expression* (ExpressionParser::*item)() = &ExpressionParser::expression);

  const Expression* variable();
  const Expression* target();  // what can be assigned to
  const Expression* filter(const Expression* subject);
  const Expression* text(std::string_view content);
  Expression* node(Expression::Kind kind, Expressions operands = {});

 private:
  [[noreturn]] void unexpected(std::string_view wanted) const;
  std::string_view keep(std::string_view content);
  std::string_view name();
  const Expression* constant(Value value);
  const Expression* binary(Operator op, const Expression* left, const Expression* right);
  const Expression* conjunction();
  const Expression* negation();
  const Expression* comparison();
  const Expression* arithmetic(int level);
  const Expression* signed_operand();
  const Expression* operand();
  const Expression* primary();
  const Expression* number();
  const Expression* postfix(const Expression* object);
  const Expression* member(const Expression* object);
  const Expression* subscript(const Expression* object);
  const Expression* test(const Expression* subject);
  Expression* call(Expression::Kind kind, const Expression* first);

  // Parses items between commas, up to and with `closer`.
  template <class ParseItem>
  void separated(std::string_view closer, ParseItem parse_item);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int nesting_ = 0;
  Program& program_;
};

}  // namespace dunlin::jinja
