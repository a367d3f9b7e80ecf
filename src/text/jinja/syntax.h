#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

// A parsed template.
namespace dunlin::jinja {

// Variables are numbered as they are parsed, so that rendering compares no names.
using Symbol = int;

struct Expression;
using Expressions = std::vector<const Expression*>;

struct Expression {
  // Each kind, and its operands.
  enum class Kind {
    kConstant,
    kVariable,
    kCaptured,     // the text of the block that a filter is applied to
    kList,         // items
    kTuple,        // items
    kDict,         // key, value, key, value...
    kAttribute,    // object
    kSubscript,    // object, key
    kSlice,        // object, start, stop, step
    kCall,         // callee, arguments
    kMethod,       // object, arguments
    kFilter,       // subject, arguments
    kTest,         // subject, arguments
    kNot,          // operand
    kNegate,       // operand
    kAnd,          // left, right
    kOr,           // left, right
    kBinary,       // left, right
    kConditional,  // value, condition, otherwise
  };

  Kind kind;
  Expressions operands;
  int line = 0;
  int depth = 1;
  Value constant;
  std::string_view name;  // of a variable, attribute or method
  Symbol symbol = 0;
  Operator op = Operator::kAdd;
  const Builtin* builtin = nullptr;        // a filter or test
  std::vector<std::string_view> keywords;  // the names of the last arguments
};

using Block = std::vector<Statement>;

struct Statement {
  enum class Kind {
    kOutput,   // prints `value`
    kIf,       // `branches`, then `otherwise`
    kFor,      // `target` in `value` if `condition`: `body`, else `otherwise`
    kSet,      // `target` = `value`
    kCapture,  // `value` of the text of `body`, set to `target` or else printed
    kMacro,    // `target`(`parameters`): `body`
    kBreak,
    kContinue,
  };

  struct Branch {
    const Expression* condition;
    Block body;
  };

  struct Parameter {
    const Expression* variable;
    const Expression* default_value;
  };

  Kind kind;
  const Expression* target = nullptr;  // a variable, a tuple of targets, or a namespace's attribute
  const Expression* value = nullptr;
  const Expression* condition = nullptr;
  Block body, otherwise;
  std::vector<Branch> branches;
  std::vector<Parameter> parameters;
};

// Moving it keeps its pointers valid; copying would not.
struct Program {
  Program() = default;
  Program(Program&&) = default;
  Program& operator=(Program&&) = default;

  static constexpr Symbol kLoop = 0;

  Block body;
  std::unordered_map<std::string_view, Symbol> symbols{{"loop", kLoop}};
  std::deque<Expression> expressions;
  std::deque<std::string> texts;
};

}  // namespace dunlin::jinja
