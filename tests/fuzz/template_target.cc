// An input is a template, and perhaps its variables.
#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "fuzz/target.h"
#include "text/chat_template.h"

namespace dunlin::fuzz {
namespace {

constexpr std::string_view kVariables = R"({"messages":[{"role":"user","content":[{"type":"text","text":" Hi \n"}]},
{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":{"a":[1,{"b":null}]}}}],"content":"é<b>😀"}],
"schema":{"type":"array","items":{"type":"string"},"pop":1,"":[]},"wide":{"key0":0},"words":["b","A","C c","it's\u0000"],
"numbers":[3,-1,2.5,0,18446744073709551615,-9223372036854775808,1e-7,1e308]})";

constexpr std::string_view kChat =
    R"({% macro show(v) %}{% if v is mapping %}{% for k, x in v.items() if x is not none %}
<{{ k }}>{{ show(x) }}{% endfor %}{% elif v is iterable and v is not string %}{% for x in v %}{{ show(x) }}{% endfor %}
{% else %}{{ v }}{% endif %}{% endmacro %}{% set ns = namespace(all='') %}{% for m in messages %}
{% set ns.all = ns.all ~ m.role + m.tool_calls|default([])|tojson(indent=1) %}{{ show(m.content) }}{% endfor %}
{{ ns.all.split('a')[-1].strip() }}{{ numbers|sum }}{{ words|sort|join(numbers[0]) }}{{ words[numbers[1]::numbers[0]] }})";

constexpr std::string_view kWords = R"({{ }} {% %} {# #} - + * ** / // % ~ == < ( ) [ ] { } , : . | = ' " \ \u \x 0 -1
 4294967296 9223372036854775807 -9223372036854775808 2**119 1e308 (1e308*9) 'nan' 0.5 '' 'é' [] {} () none null true
 missing loop ns messages words numbers schema numbers[4] numbers[5] range(3) namespace() [::-1] [0] |abs |capitalize
 |count |default |dictsort |escape |first |float |indent(2) |int |items |join |last |length |list |lower |map('int')
 |map(attribute='a.0') |max |min |reject |rejectattr('a') |replace('a','b',1) |reverse |safe |select('odd') |sort
 |selectattr('a','in',words) |string |sum |title |tojson(indent=1) |trim |unique |upper .count('a',0,1) .find('a',1)
 .split('a',1) .splitlines() .startswith('a',1) .get(1) .values() strftime_now('%Y') divisibleby sameas 'map', |map('map','list'))";

bool run(std::string_view input, const std::filesystem::path& /*file*/) {
  static const Json kUsual = Json::parse(kVariables);
  const auto [source, variables] = split_input(input);
  const Json given = Json::parse(variables, nullptr, false);
  try {
    const ChatTemplate chat = ChatTemplate::from_source(source, "input");
    chat.render(given.is_discarded() ? kUsual : given, !given.is_discarded() && input.size() % 4 == 0);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Target template_target() {
  Target target{split(read_text_file(DUNLIN_SOURCE_DIR "/tests/e2e/jinja_cases.txt"), "\n"), split(kWords), run};
  target.seeds.insert(target.seeds.end(), 20, std::string(kChat) + kSeparator + std::string(kVariables));
  return target;
}

}  // namespace dunlin::fuzz
