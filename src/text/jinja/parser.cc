#include "text/jinja/parser.h"

#include <algorithm>
#include <unordered_set>

#include "text/jinja/builtins.h"
#include "text/jinja/expression_parser.h"

namespace dunlin::jinja {
namespace {

using Kind = Statement::Kind;

constexpr size_t kMaxSourceBytes = 1 << 20;

class Parser {
 public:
  Parser(std::string_view source, Program& program) : in_(tokenize(source), program), program_(program) {}

  void run() {
    program_.body = block({});
    // Variables are data, so a name that the template never binds can only be called if it is built in.
    for (const Expression& expression : program_.expressions) {
      if (expression.kind != Expression::Kind::kCall) continue;
      const Expression& callee = *expression.operands[0];
      if (callee.kind == Expression::Kind::kVariable && !bound_.contains(callee.symbol) &&
          !find_function(callee.name)) {
        fail_at(callee.line, "the function {}() is not supported", callee.name);
      }
    }
  }

 private:
  // Where the parser is, for the statements that are not allowed everywhere.
  struct Place {
    bool in_scope = false;
    bool in_loop = false;
  };

  void close_tag() { in_.take(Token::Kind::kClose, "the end of the tag"); }

  // Parses up to a tag named in `ends`, and stops at its name. Without any, parses to the end.
  Block block(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Nesting nesting(in_);
    Block statements;
    const int first_line = in_.peek().line;
    while (in_.peek().kind != Token::Kind::kEnd) {
      const Token& token = in_.take(in_.peek().kind, "");
      if (token.kind == Token::Kind::kText) {
        statements.push_back({.kind = Kind::kOutput, .value = in_.text(token.text)});
        continue;
      }
      if (token.kind == Token::Kind::kOutput) {
        statements.push_back({.kind = Kind::kOutput, .value = in_.tuple()});
      } else if (std::ranges::any_of(ends, [&](std::string_view end) { return in_.at(end); })) {
        return statements;
      } else {
        statements.push_back(statement());
      }
      close_tag();
    }
    if (ends.size() > 0) fail_at(first_line, "the block that starts here has no {}", *ends.begin());
    return statements;
  }

  // Ends the current tag, and parses the block after it.
  Block body(Place place, std::initializer_list<std::string_view> ends) {
    in_.accept(":");
    close_tag();
    const Place outer = std::exchange(place_, place);
    Block statements = block(ends);
    place_ = outer;
    return statements;
  }

  Block scoped_body(std::string_view end) {
    Block statements = body({.in_scope = true}, {end});
    in_.expect(end);
    return statements;
  }

  const Expression* bind(const Expression* target) {
    if (target->kind == Expression::Kind::kVariable) bound_.insert(target->symbol);
    for (const Expression* part : target->operands) bind(part);
    return target;
  }

  Statement statement() {
    const Token& tag = in_.take(Token::Kind::kName, "the name of a tag");
    if (tag.text == "if") return if_statement();
    if (tag.text == "for") return for_statement();
    if (tag.text == "set") return set_statement();
    if (tag.text == "macro") return macro_statement();
    if (tag.text == "filter") return capture(nullptr, in_.filter(captured()), "endfilter");
    if (tag.text == "generation") return capture(nullptr, captured(), "endgeneration");
    if (tag.text != "break" && tag.text != "continue") {
      fail_at(tag.line, "the tag '{}' is misplaced or not supported", tag.text);
    }
    if (!place_.in_loop) fail_at(tag.line, "'{}' is not directly in a loop", tag.text);
    return {tag.text == "break" ? Kind::kBreak : Kind::kContinue};
  }

  Statement if_statement() {
    Statement made{Kind::kIf};
    do {
      made.branches.push_back({in_.tuple(&ExpressionParser::disjunction), body(place_, {"endif", "elif", "else"})});
    } while (in_.accept("elif"));
    if (in_.accept("else")) made.otherwise = body(place_, {"endif"});
    in_.expect("endif");
    return made;
  }

  Statement for_statement() {
    Statement made{.kind = Kind::kFor, .target = bind(in_.tuple(&ExpressionParser::target))};
    in_.expect("in");
    made.value = in_.tuple(&ExpressionParser::disjunction);
    if (in_.accept("if")) made.condition = in_.expression();
    if (in_.at("recursive")) fail_at(in_.peek().line, "recursive loops are not supported");
    made.body = body({.in_scope = true, .in_loop = true}, {"endfor", "else"});
    if (in_.accept("else")) made.otherwise = body({.in_scope = true, .in_loop = place_.in_loop}, {"endfor"});
    in_.expect("endfor");
    return made;
  }

  Statement set_statement() {
    const Expression* target = bind(in_.tuple(&ExpressionParser::target));
    if (!in_.accept("=")) return capture(target, captured(), "endset");
    return {.kind = Kind::kSet, .target = target, .value = in_.tuple()};
  }

  const Expression* captured() { return in_.node(Expression::Kind::kCaptured); }

  Statement capture(const Expression* target, const Expression* value, std::string_view end) {
    while (in_.accept("|")) value = in_.filter(value);
    return {.kind = Kind::kCapture, .target = target, .value = value, .body = scoped_body(end)};
  }

  Statement macro_statement() {
    if (place_.in_scope) fail_at(in_.peek().line, "a macro inside a loop, a block or another macro is not supported");
    Statement made{.kind = Kind::kMacro, .target = bind(in_.variable())};
    in_.expect("(");
    while (!in_.accept(")")) {
      if (!made.parameters.empty()) in_.expect(",");
      made.parameters.push_back({bind(in_.variable()), in_.accept("=") ? in_.expression() : nullptr});
    }
    made.body = scoped_body("endmacro");
    return made;
  }

  ExpressionParser in_;
  Program& program_;
  Place place_;
  std::unordered_set<Symbol> bound_;
};

}  // namespace

Program parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) fail_at(1, "the template is longer than {} MiB", kMaxSourceBytes >> 20);
  Program program;
  Parser(source, program).run();
  return program;
}

}  // namespace dunlin::jinja
