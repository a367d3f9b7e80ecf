// Prints the CPU time that ReplyParser takes for replies of growing size, in pieces of four bytes, about a token's.
#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <string>

#include "text/parsed_reply.h"

namespace dunlin {
namespace {

constexpr size_t kPieceBytes = 4;
constexpr int kRepeats = 3;

// The reply is `before`, `unit` over and over, and `after`. For M3 they are inside the parameter `v`.
struct Shape {
  std::string name;
  std::string schema;
  std::string before;
  std::string unit;
  std::string after;
  Markup markup = Markup::kMiniMaxM3;
};

std::vector<Shape> shapes() {
  const std::string string = R"({"type":"string"})", code = "  if (a[i] < 2) print(\"é\");\n";
  std::string wide = R"({"anyOf":[{})";
  for (int i = 0; i < 1000; ++i) wide += fmt::format(R"(,{{"properties":{{"k{}":{{}}}}}})", i);
  return {
      {"String", string, "", code},
      {"String of near markers", string, "", "]<]minimax[>"},
      {"Blanks", string, "", " "},
      {"Digits", R"({"type":["number","string"]})", "0.", "1"},
      {"JSON text", R"({"type":"array"})", "[", R"({"a": [1, "b"]}, )", "1]"},
      {"Items", R"({"items":{"type":"integer"}})", "", "§<item>1§</item>"},
      {"Items, 60 deep, no schema", "{}", repeated("§<item>", 60), "§<item>1§</item>", repeated("§</item>", 60)},
      {"Members of a union of 1,000", wide + "]}", "", "§<k>1§</k>"},
      {"Value without opening tag", "{}", "§", code, "§</k>"},
      {"Calls", string, "", "§</v>§</invoke>§</tool_call>§<tool_call>§<invoke name=\"f\">§<v>a"},
      {"Qwen3 string", "{}", "", "print(\\\"é\\\");\\n", "", Markup::kQwen3},
  };
}

std::string reply_of(const Shape& shape, size_t bytes) {
  const std::string unit = with_markers(shape.unit);
  const std::string inside = shape.before + repeated(unit, bytes / unit.size()) + shape.after;
  if (shape.markup == Markup::kQwen3) {
    return "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"v\": \"" + inside + "\"}}\n</tool_call>";
  }
  return with_markers("§<tool_call>\n§<invoke name=\"f\">§<v>" + inside + "§</v>§</invoke>\n§</tool_call>");
}

double milliseconds(const ReplySyntax& syntax, std::string_view reply) {
  const std::clock_t start = std::clock();
  ReplyParser parser(syntax);
  std::vector<ReplyDelta> deltas;
  for (size_t at = 0; at < reply.size(); at += kPieceBytes) {
    deltas.clear();
    parser.push(reply.substr(at, kPieceBytes), deltas);
  }
  parser.finish(deltas);
  return 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

}  // namespace
}  // namespace dunlin

int main() {  // NOLINT(bugprone-exception-escape)
  using namespace dunlin;
  fmt::print("| Argument | 100 KB | 1 MB | 10 MB |\n|---|---|---|---|\n");
  for (const Shape& shape : shapes()) {
    const Json parameters = {{"properties", {{"v", Json::parse(shape.schema)}}}};
    const ReplySyntax syntax = syntax_of(shape.markup, ReplyStart::kContent, parameters);
    fmt::print("| {} |", shape.name);
    for (const size_t bytes : {100'000, 1'000'000, 10'000'000}) {
      const std::string reply = reply_of(shape, bytes);
      if (const ParsedReply parsed = ParsedReply::whole(syntax, reply); parsed.calls.empty()) {
        throw std::logic_error("the reply has no call");
      }
      double best = milliseconds(syntax, reply);
      for (int i = 1; i < kRepeats; ++i) best = std::min(best, milliseconds(syntax, reply));
      fmt::print(" {:.1f} ms |", best);
    }
    fmt::print("\n");
  }
}
