"""Chat templates render as in transformers."""

import json
import random
import struct
from pathlib import Path

import pytest
from harness import SHARED
from text_driver import RefusedError, random_text
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

VARIABLES = {
    "messages": [{"role": "user", "content": " Hi \n"}, {"role": "assistant", "content": "é<b>😀", "id": 7}],
    "schema": {"type": "array", "items": {"type": "string"}, "pop": 1, "": [], "o": {}},
    "wide": {f"key{i}": i for i in range(40)},
    "numbers": [3, -1, 2.5, 0, 2**64 - 1, -(2**63), 1e-7, 1e16, 1.0],
    "words": ["b", "A", "a", "C c", "it's", 'say "it\'s"\x00\x7f\xa0\u2028\U0001f600\U000e0001'],
}
CASES = (Path(__file__).parent / "jinja_cases.txt").read_text().splitlines()


def outcomes(text, source, messages, continue_final_message=False, **variables):
    """Our rendering and that of transformers, with None for a failure."""
    options = {"continue_final_message": continue_final_message}
    try:
        ours = text("render", text=source, variables={"messages": messages, **variables}, **options)
    except RefusedError:
        ours = None
    try:
        theirs = render_jinja_template([messages], chat_template=source, **options, **variables)[0][0]
    except Exception:
        theirs = None
    return ours, theirs


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_language(text):
    """A case is one line, with ¶ for a line break. Both sides must fail on those that start with ✗."""
    wrong = {}
    for case in CASES:
        ours, theirs = outcomes(text, case.replace("¶", "\n"), **VARIABLES)
        if ours != theirs or (theirs is None) != case.startswith("✗"):
            wrong[case] = (ours, theirs)
    assert wrong == {}


def test_white_space_control(text):
    rng = random.Random(5)
    tags = ["{{%{} set a = 1 {}%}}", "{{#{} note {}#}}", "{{{{{} 1 {}}}}}", "{{%{} raw {}%}} \n{{{{\n {{% endraw %}}"]
    rendered = 0
    for _ in range(1500):
        source = "".join(
            rng.choice(tags).format(*rng.choices(["", "", "", "-", "-", "+"], k=2))
            if rng.random() < 0.3
            else rng.choice([" ", "\t", "\n", "\n", "\r\n", "\r", "x", "\xa0", "\x1c"])
            for _ in range(rng.randrange(12))
        )
        ours, theirs = outcomes(text, source, [])
        assert ours == theirs, ascii(source)
        rendered += ours is not None
    assert rendered > 1000


def test_operators_on_random_operands(text):
    rng = random.Random(6)
    values = [0, 2, -3, 7, 1.5, True, None, "", "ab", "b", [], [2, "b"], {"b": 2}]
    variables = {f"v{i}": value for i, value in enumerate(values)}
    atoms = [*variables, "missing"]
    operators = ["+", "-", "*", "/", "//", "~", "==", "!=", "<", ">=", "in", "not in", "and", "or", "if", "or not"]
    suffixes = [""] * 12 + ["[0]", "[-1]", "[1:]", "[::-1]", ".b", "|length", "|string", "|list", " is sequence"]
    rendered = 0
    for _ in range(1000):
        a, b, c = (f"({rng.choice(atoms)}{rng.choice(suffixes)})" for _ in range(3))
        source = " ".join(["{{", a, rng.choice(operators), b, rng.choice(operators), c, "}}"])
        ours, theirs = outcomes(text, source, [], **variables)
        assert ours == theirs, source
        rendered += ours is not None
    assert rendered > 200


def random_json(rng, depth=0):
    draw = rng.randrange(8 if depth < 3 else 6)
    if draw < 2:
        return random_text(rng, length=6)
    if draw < 4:
        return rng.choice([None, True, False, 0, -7, 2**63, 1.0, 1e-7, 1e15, 1e16, -0.0, 0.0001, 1e100])
    if draw < 6:
        return struct.unpack("d", struct.pack("Q", rng.randrange(0x7FF << 52)))[0] if draw == 4 else rng.random()
    return (
        random_object(rng, depth + 1) if draw == 6 else [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    )


def random_object(rng, depth=0):
    return {random_text(rng, length=3): random_json(rng, depth) for _ in range(rng.randrange(4))}


def test_prints_random_json(text):
    rng = random.Random(7)
    source = "{{ v|tojson }} {{ v|tojson(indent=2, sort_keys=true) }} {{ v|tojson(true, separators=(',', ':')) }}"
    for _ in range(500):
        ours, theirs = outcomes(text, source, [], v=random_json(rng))
        assert theirs is not None and ours == theirs


def random_message(rng, role):
    def words():
        return random_text(rng, ["<mm:think>", "</mm:think>", "<think>", "</think>"], length=10)

    message = {"role": role, "content": words()}
    if rng.random() < 0.2:
        parts = [{"type": "text", "text": words()}, {"type": "image"}, {"type": "other", "output": 1.0}, {"a": "b"}]
        message["content"] = rng.choice([None, rng.sample(parts, 2)])
    if role == "assistant" and rng.random() < 0.4:
        message["reasoning_content"] = words()
    if role == "assistant" and rng.random() < 0.6:
        calls = [{"name": f"tool{i}", "arguments": random_object(rng)} for i in range(rng.randint(1, 2))]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def random_request(rng):
    roles = rng.choice([[], [], ["system"], ["root", "developer"]]) + ["user"]
    messages = [random_message(rng, role) for role in roles]
    for _ in range(rng.randrange(6)):
        answers_call = "tool_calls" in messages[-1] or (messages[-1]["role"] == "tool" and rng.random() < 0.5)
        roles = ["tool"] if answers_call else ["assistant"] * 9 + ["user"] * 9 + ["system", "tool"]
        messages.append(random_message(rng, rng.choice(roles)))
    function = {"name": "tool0", "description": random_text(rng), "parameters": random_object(rng)}
    options = {
        "tools": [{"type": "function", "function": function}] * rng.randrange(3),
        "thinking_mode": rng.choice(["enabled", "disabled", "adaptive"]),
        "reasoning_effort": "high",
        "model_identity": "You are a test.",
        rng.choice(["add_generation_prompt"] * 2 + ["continue_final_message"]): True,
    }
    return {"messages": messages} | {name: value for name, value in options.items() if rng.random() < 0.6}


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.m3.1-flash.jinja", "small_model"])
def test_published_templates(text, request, name):
    if name == "small_model":
        source = AutoTokenizer.from_pretrained(request.getfixturevalue(name)).chat_template
    elif SHARED.is_dir():
        source = (SHARED / "data/chat" / name).read_text()
    else:
        pytest.skip("needs ../shared")
    rng = random.Random(8)
    results = [outcomes(text, source, **random_request(rng)) for _ in range(600)]
    for ours, theirs in results:
        assert ours == theirs
    assert sum(ours is not None for ours, _ in results) > 200


SHOW_TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ pad_token is defined }}|{{ tools }}|{{ documents }}"
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": SHOW_TOKENS, "bos_token": "a", "image_token": "b"}},
        {"tokenizer_config.json": {"chat_template": NAMED}},
        {"tokenizer_config.json": {"chat_template": "loses"}, "chat_template.jinja": "wins\r\n{{ tools }}\r\n"},
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "with tools"},
        {"chat_template.jinja": SHOW_TOKENS, "special_tokens_map.json": {"eos_token": {"content": "b"}}},
    ],
)
def test_finds_the_template_and_tokens_of_a_folder(text, tmp_path, files):
    vocabulary = {"added_tokens": [], "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}}
    for name, content in ({"tokenizer.json": vocabulary, "tokenizer_config.json": {}} | files).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    messages = VARIABLES["messages"]
    for options in [{}, {"tools": []}, {"bos_token": "given"}]:
        expected = oracle.apply_chat_template(messages, tokenize=False, **options)
        assert text("render", folder=tmp_path, variables={"messages": messages, **options}) == expected


@pytest.mark.parametrize("body", ["m.content", "m.content|trim", "m.content|upper", "m.content[0].text"])
@pytest.mark.parametrize("content", ["Once upon ", "", [{"type": "text", "text": "a "}, {"type": "image"}]])
def test_continues_the_final_message(text, body, content):
    source = "{% for m in messages %}<{{ " + body + " }}>{% endfor %}"
    ours, theirs = outcomes(text, source, [{"role": "assistant", "content": content}], continue_final_message=True)
    assert ours == theirs
