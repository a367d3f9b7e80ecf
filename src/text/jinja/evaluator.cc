#include "text/jinja/evaluator.h"

#include <algorithm>
#include <deque>

#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/print.h"

namespace dunlin::jinja {
namespace {

constexpr int64_t kBaseWork = 10'000'000;
constexpr int64_t kWorkPerInputWeight = 256;
constexpr int64_t kObjectWork = 8;  // a loop or namespace stays in memory to the end
constexpr int kMaxDepth = 2000;     // of blocks and expressions, through macro calls

enum class Flow { kNext, kBreak, kContinue };

class Evaluator {
 public:
  Evaluator(const Program& program, const Dict& variables)
      : globals_(program.symbols.size()),
        work_(kBaseWork + kWorkPerInputWeight * static_cast<int64_t>(variables.extent().weight)) {
    for (const auto& [name, symbol] : program.symbols) {
      const Value* given = variables.find(borrowed(name));
      const Builtin* function = find_function(name);
      globals_[symbol] = given ? *given : function ? Value(function) : Undefined{name};
    }
  }

  int line() const { return line_; }

  Flow run(const Block& block, std::string& out) {
    const Descent descent(*this);
    for (const Statement& statement : block) {
      if (const Flow flow = run(statement, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

 private:
  // One level of recursion, which is one unit of work too.
  struct Descent {
    explicit Descent(Evaluator& evaluator) : depth(evaluator.depth_) {
      evaluator.work_.spend(1);
      if (++depth > kMaxDepth) fail("macros call each other too deeply");
    }
    ~Descent() { --depth; }
    int& depth;
  };

  // What is set while it lives is local to it. The scope of a macro also hides its caller's locals.
  class Scope {
   public:
    explicit Scope(Evaluator& evaluator, bool is_macro = false)
        : evaluator_(evaluator), scope_start_(evaluator.scope_start_), frame_start_(evaluator.frame_start_) {
      evaluator.scope_start_ = evaluator.locals_.size();
      if (is_macro) evaluator.frame_start_ = evaluator.locals_.size();
    }
    ~Scope() {
      evaluator_.locals_.resize(*evaluator_.scope_start_);
      evaluator_.scope_start_ = scope_start_;
      evaluator_.frame_start_ = frame_start_;
    }

   private:
    Evaluator& evaluator_;
    std::optional<size_t> scope_start_;
    size_t frame_start_;
  };

  // Pays for a value that was just built or read through.
  Value paid(Value value) {
    work_.spend(value.own_weight());
    return value;
  }

  Value* find_local(Symbol symbol, size_t start) {
    for (size_t i = locals_.size(); i-- > start;) {
      if (locals_[i].first == symbol) return &locals_[i].second;
    }
    return nullptr;
  }

  void set(Symbol symbol, Value value) {
    Value* place = scope_start_ ? find_local(symbol, *scope_start_) : &globals_[symbol];
    (place ? *place : locals_.emplace_back(symbol, Value()).second) = std::move(value);
  }

  void assign(const Expression& target, Value value) {
    if (target.kind == Expression::Kind::kVariable) return set(target.symbol, std::move(value));
    if (target.kind == Expression::Kind::kAttribute) {
      const Value object = evaluate(*target.operands[0]);
      if (!object.is<Dict*>()) object.reject("a namespace");
      Dict& members = **object.get<Dict*>();
      members.forget_extent();
      return members.set(borrowed(target.name), std::move(value));
    }
    const Value all = iterate(value);
    const std::vector<Value>& items = all.list()->items;
    if (items.size() != target.operands.size()) {
      fail("cannot unpack {} values into {} names", items.size(), target.operands.size());
    }
    for (size_t i = 0; i < items.size(); ++i) assign(*target.operands[i], items[i]);
  }

  void output(const Value& value, std::string& out) {
    work_.spend(value.weight());
    print(out, value);
  }

  Flow run(const Statement& statement, std::string& out) {
    switch (statement.kind) {
      case Statement::Kind::kOutput:
        output(evaluate(*statement.value), out);
        break;
      case Statement::Kind::kIf:
        for (const Statement::Branch& branch : statement.branches) {
          if (evaluate(*branch.condition).truthy()) return run(branch.body, out);
        }
        return run(statement.otherwise, out);
      case Statement::Kind::kFor:
        return run_loop(statement, out);
      case Statement::Kind::kSet:
        assign(*statement.target, evaluate(*statement.value));
        break;
      case Statement::Kind::kCapture:
        run_capture(statement, out);
        break;
      case Statement::Kind::kMacro:
        assign(*statement.target, &statement);
        break;
      case Statement::Kind::kBreak:
        return Flow::kBreak;
      case Statement::Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Value loop_items(const Statement& statement) {
    const Value source = evaluate(*statement.value);
    Value all = source.list() ? source : paid(iterate(source));
    if (!statement.condition) return all;
    List kept;
    for (const Value& item : all.list()->items) {
      const Scope scope(*this);
      assign(*statement.target, item);
      if (evaluate(*statement.condition).truthy()) kept.append(item);
    }
    return kept;
  }

  Flow run_loop(const Statement& statement, std::string& out) {
    work_.spend(kObjectWork);
    Loop& loop = loops_.emplace_back(loop_items(statement));
    // As in Jinja, `else` runs unless some pass got to the end of the body.
    bool completed = false;
    for (size_t i = 0; i < loop.items.list()->items.size(); ++i) {
      const Scope scope(*this);
      loop.index = i;
      set(Program::kLoop, &std::as_const(loop));
      assign(*statement.target, loop.items.list()->items[i]);
      const Flow flow = run(statement.body, out);
      if (flow == Flow::kBreak) break;
      completed |= flow == Flow::kNext;
    }
    if (completed) return Flow::kNext;
    const Scope scope(*this);
    return run(statement.otherwise, out);
  }

  void run_capture(const Statement& statement, std::string& out) {
    std::string text;
    {
      const Scope scope(*this);
      run(statement.body, text);
    }
    captured_ = std::move(text);
    Value value = evaluate(*statement.value);
    if (!statement.target) return output(value, out);
    assign(*statement.target, std::move(value));
  }

  Value evaluate(const Expression& expression) {
    using enum Expression::Kind;
    const Descent descent(*this);
    line_ = expression.line;
    const auto operand = [&](size_t i) { return evaluate(*expression.operands[i]); };
    switch (expression.kind) {
      case kConstant:
        return expression.constant;
      case kVariable: {
        const Value* local = find_local(expression.symbol, frame_start_);
        return local ? *local : globals_[expression.symbol];
      }
      case kCaptured:
        return captured_;
      case kList:
      case kTuple:
        return make_list(expression);
      case kDict:
        return make_dict(expression);
      case kAttribute:
        return attribute(operand(0), expression.name);
      case kSubscript:
      case kSlice:
        return index(expression);
      case kCall:
      case kMethod:
      case kFilter:
      case kTest:
        return call(expression);
      case kNot:
        return !operand(0).truthy();
      case kNegate:
        return negate(operand(0));
      case kAnd:
      case kOr: {
        Value left = operand(0);
        return left.truthy() == (expression.kind == kOr) ? std::move(left) : operand(1);
      }
      case kBinary:
        return binary(expression);
      case kConditional:
        return operand(operand(1).truthy() ? 0 : 2);
    }
    return {};
  }

  Value make_list(const Expression& expression) {
    List list(expression.kind == Expression::Kind::kTuple ? List::Kind::kTuple : List::Kind::kList);
    for (const Expression* item : expression.operands) list.append(evaluate(*item));
    return list;
  }

  Value make_dict(const Expression& expression) {
    Dict dict;
    for (size_t i = 0; i < expression.operands.size(); i += 2) {
      Value key = evaluate(*expression.operands[i]);
      dict.set(std::move(key), evaluate(*expression.operands[i + 1]));
    }
    return dict;
  }

  Value index(const Expression& expression) {
    const Expressions& operands = expression.operands;
    const Value object = evaluate(*operands[0]), first = evaluate(*operands[1]);
    if (object.text()) work_.spend(object.weight());
    if (expression.kind == Expression::Kind::kSubscript) return subscript(object, first);
    const Value stop = evaluate(*operands[2]);
    return paid(slice(object, first, stop, evaluate(*operands[3])));
  }

  Value binary(const Expression& expression) {
    const Value left = evaluate(*expression.operands[0]), right = evaluate(*expression.operands[1]);
    return apply(expression.op, left, right, work_);
  }

  Value call(const Expression& expression) {
    const Expressions& operands = expression.operands;
    Call given{.self = evaluate(*operands[0]), .namespaces = &namespaces_, .work = &work_};
    const size_t first_named = operands.size() - expression.keywords.size();
    for (size_t i = 1; i < operands.size(); ++i) {
      Value argument = evaluate(*operands[i]);
      if (i < first_named) {
        given.positional.push_back(std::move(argument));
      } else {
        given.named.emplace_back(expression.keywords[i - first_named], std::move(argument));
      }
    }
    line_ = expression.line;
    const Value& self = given.self;
    if (expression.kind == Expression::Kind::kTest) return expression.builtin->call(given);
    if (expression.kind == Expression::Kind::kCall) {
      if (self.is<const Statement*>()) return call_macro(**self.get<const Statement*>(), given);
      if (!self.is<const Builtin*>()) self.reject("a macro or function");
      work_.spend(kObjectWork);
      return paid((*self.get<const Builtin*>())->call(given));
    }
    if (self.text()) work_.spend(self.weight());
    if (expression.kind == Expression::Kind::kMethod) return paid(call_method(expression.name, given));
    if (!expression.builtin->reads_items) return expression.builtin->call(given);
    work_.spend(self.own_weight());
    return paid(expression.builtin->call(given));
  }

  Value call_macro(const Statement& macro, const Call& given) {
    std::vector<Argument> arguments;
    arguments.reserve(macro.parameters.size());
    for (const Statement::Parameter& parameter : macro.parameters) arguments.push_back({parameter.variable->name});
    given.fill(arguments);
    const Scope scope(*this, true);
    for (size_t i = 0; i < arguments.size(); ++i) {
      const auto& [variable, default_value] = macro.parameters[i];
      const bool takes_default = !arguments[i].given && default_value;
      set(variable->symbol,
          takes_default ? evaluate(*default_value) : arguments[i].value_or(Undefined{variable->name}));
    }
    std::string text;
    run(macro.body, text);
    return text;
  }

  std::vector<Value> globals_;
  std::vector<std::pair<Symbol, Value>> locals_;
  std::optional<size_t> scope_start_;  // in locals_; empty at the top level
  size_t frame_start_ = 0;
  Value captured_;
  // Values only point at these, so that they can refer to each other without leaking.
  std::deque<Dict> namespaces_;
  std::deque<Loop> loops_;
  Work work_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

std::string render(const Program& program, const Dict& variables) {
  Evaluator evaluator(program, variables);
  std::string out;
  try {
    evaluator.run(program.body, out);
  } catch (const Raised&) {
    throw;
  } catch (const Error& error) {
    fail_at(evaluator.line(), "{}", error.what());
  }
  return out;
}

}  // namespace dunlin::jinja
