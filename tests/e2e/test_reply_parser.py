"""M3's replies parse as its published templates and tokenizer write them."""

import json
import random

import pytest
from harness import SHARED, needs_shared
from text_driver import random_text

pytestmark = needs_shared

STARTS = {"enabled": "reasoning", "disabled": "content", "adaptive": "open"}


def parse(text, folder, output, mode, tools):
    """The driver fails unless the result is the same whole, byte by byte, and cut in two at every place."""
    ways = text("parse_reply", folder=folder, text=output, start=STARTS[mode], tools=[t["function"] for t in tools])
    assert ways["as_tokens"] == ways["as_text"]
    reply = ways["as_text"]
    return {
        "reasoning": reply["reasoning"] or None,
        "content": reply["content"] or None,
        "tool_calls": [{"name": name, "arguments": json.loads(arguments)} for name, arguments in reply["calls"]],
    }


def test_published_cases(text, m3_tokenizer):
    cases = [json.loads(line) for line in (SHARED / "data/chat/parser_cases.jsonl").read_text().splitlines()]
    assert cases
    for case in cases:
        parsed = parse(text, m3_tokenizer, case["output"], case["thinking_mode"], case["tools"])
        # As text, so that the order of keys counts, and 1 is neither 1.0 nor true.
        assert json.dumps(parsed) == json.dumps(case["expect"]), case["name"]


def words(rng, *extra):
    """Text that the tokenizer gives back unchanged, as a model's own output is."""
    lookalikes = ["null", "true", "007", "[1]", "</item>", "]<]minimax", "<think>", *extra]
    return "".join(c for c in random_text(rng, lookalikes, length=5) if c.isascii() or c in "ß中文👩")


def random_schema(rng, definitions, depth):
    kind = rng.choice(["string", "string", "integer", "number", "boolean", "enum"] + ["array", "object"] * (depth < 3))
    if kind == "object":
        schema = object_schema(rng, definitions, depth)
    elif kind == "array":
        schema = {"type": "array", "items": random_schema(rng, definitions, depth + 1)}
    else:
        schema = {"enum": ["1", 2, "true", False]} if kind == "enum" else {"type": kind}
    if rng.random() < 0.2:
        definitions[name := f"d{len(definitions)}"] = schema
        schema = {"$ref": f"#/$defs/{name}"}
    if rng.random() < 0.2:
        schema = {rng.choice(["anyOf", "oneOf"]): [schema, {"type": "string"}]}
    return schema


def object_schema(rng, definitions, depth):
    if depth > 0 and rng.random() < 0.2:
        return {"type": "object", "additionalProperties": random_schema(rng, definitions, depth + 1)}
    keys = rng.sample(["filename", "file_content", "item", "invoke", "-C", "名 称", "/v1"], rng.randint(1, 3))
    return {"type": "object", "properties": {key: random_schema(rng, definitions, depth + 1) for key in keys}}


def random_value(rng, schema, definitions):
    def inner(part):
        return random_value(rng, part, definitions)

    match schema:
        case {"$ref": reference}:
            return inner(definitions[reference.removeprefix("#/$defs/")])
        case {"anyOf": [first, _]} | {"oneOf": [first, _]}:
            return inner(first)
        case {"enum": values}:
            return rng.choice(values)
        case {"items": items}:
            return [inner(items) for _ in range(rng.randrange(3))]
        case {"properties": properties}:
            return {key: inner(part) for key, part in properties.items() if rng.random() < 0.8}
        case {"additionalProperties": part}:
            return {key: inner(part) for key in rng.sample(["item", "x"], rng.randrange(3))}
    return {
        "string": words(rng, "<filepath>", "</mm:think>"),
        "integer": rng.randrange(-(2**63), 2**64) >> rng.randrange(64),
        "number": rng.uniform(-1, 1) * 10 ** rng.randrange(-20, 20),
        "boolean": rng.random() < 0.5,
    }[schema["type"]]


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.m3.1-flash.jinja"])
def test_rendered_calls_parse_back(text, m3_tokenizer, name):
    source = (SHARED / "data/chat" / name).read_text()
    rng = random.Random(name)
    for _ in range(100):
        tools, calls = [], []
        for index in range(rng.randint(1, 2)):
            definitions = {}
            schema = object_schema(rng, definitions, 0) | {"$defs": definitions}
            tools.append({"type": "function", "function": {"name": f"tool{index}", "parameters": schema}})
            calls.append({"name": f"tool{index}", "arguments": random_value(rng, schema, definitions)})
        reply = {"reasoning": words(rng) or None, "content": words(rng) or None, "tool_calls": calls}

        question = {"role": "user", "content": "Go."}
        answer = {"role": "assistant", "reasoning_content": reply["reasoning"] or ""} | reply
        prompt = text("render", text=source, variables={"messages": [question], "add_generation_prompt": True})
        history = text("render", text=source, variables={"messages": [question, answer]})
        output = history.removeprefix(prompt).removesuffix("[e~[\n")
        assert json.dumps(parse(text, m3_tokenizer, output, "adaptive", tools)) == json.dumps(reply), output
