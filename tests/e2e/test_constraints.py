"""Random replies under a constraint, held to the jsonschema package."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from harness import serve
from miniatures import Layout, m3_text, write_m3
from scripted import NS
from text_driver import RefusedError


def record(required=None, **properties):
    keys = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}


def array(items, **more):
    return {"type": "array", "items": items} | more


def string(**more):
    return {"type": "string"} | more


def integer(**more):
    return {"type": "integer"} | more


def number(**more):
    return {"type": "number"} | more


FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
TREE = record(["name"], name=string(maxLength=3), children=array({"$ref": "#/$defs/tree"}, maxItems=2))
SCHEMAS = {
    "scalars": record(text=string(), count=integer(), ratio=number(), flag={"type": "boolean"}, none={"type": "null"}),
    "optional": record(["c"], a=integer(), b=string(), c={"type": "boolean"}, d=array(string())),
    "keys": record(**{"filename": string(), "-C": integer(), "a b/é@": record(item=integer()), 'q"': string()}),
    "listed": record(
        mode={"enum": ["fast", "007", "true", "", 'a"\n']},
        mixed={"enum": ["auto", 5, None, [1, "a"]]},
        only={"const": {"a": 1}},
        cut=integer(enum=[1, 2, "x", 30], maximum=9),
    ),
    "ranges": record(
        a=integer(minimum=-12, exclusiveMaximum=7),
        b=integer(exclusiveMinimum=99.5),
        c=number(exclusiveMinimum=0, maximum=0.25),
        d=number(maximum=-3),
        e=integer(minimum=-22, maximum=40, multipleOf=5),
    ),
    "lengths": record(
        a=string(minLength=1), b=string(minLength=4), c=string(maxLength=1), d=string(minLength=2, maxLength=9)
    ),
    "patterns": record(
        a=string(pattern=r"^[A-Z]{2}-\d{1,3}$"),
        b=string(pattern=r'^(\\|"|[^a-y]){2,4}$'),
        c=string(pattern="^id_[a-f]+$", minLength=5, maxLength=6),
        d=string(pattern=r"^1(\.\d+)?$"),
    ),
    "formats": record(**{name: string(format=name) for name in FORMATS}),
    "counted": record(
        a=string(format="email", maxLength=12),
        b=string(format="uri", minLength=4, maxLength=12),
        c=string(format="hostname", maxLength=8),
        d=string(pattern="^[A-Z].{17,20}$"),
        e=string(pattern="^ab?c", minLength=4, maxLength=6),
        f=string(pattern=r"\S"),
    ),
    "arrays": record(
        a=array(array(integer(minimum=0, maximum=9)), minItems=2, maxItems=3),
        b=array(False, prefixItems=[string(), integer(), {"type": "boolean"}], minItems=2),
        c=array({"type": ["integer", "null"]}),
    ),
    "unions": record(
        a={"type": ["string", "null"]},
        b={"anyOf": [integer(minimum=10), string()]},
        c={"anyOf": [string(), array(integer())]},
        d={"anyOf": [array(string(), minItems=1), string()]},
        e={"anyOf": [record([], x=integer()), array(integer()), {"type": "null"}]},
    ),
    "tagged": {"oneOf": [record(kind={"const": "a"}, value=string()), record(kind={"const": "b"}, value=integer())]},
    "merged": {
        "allOf": [{"properties": {"a": integer(minimum=3)}}, {"properties": {"a": {"maximum": 5}, "b": string()}}],
        "required": ["a", "c"],
    },
    "recursive": record(root={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE}},
    "dead_ends": record(
        ["e"], e=integer(), a=False, b=integer(minimum=2, maximum=1), c=array(False), d=string(minLength=2, maxLength=1)
    ),
    "maps": record(env={"type": "object", "additionalProperties": integer(), "minProperties": 1, "maxProperties": 2}),
    "free": record(anything={}, sized={"minLength": 2}),
}
FORMS = ["content", "m3", "qwen3"]


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


@pytest.fixture
def random_values(text, tmp_path):
    """The JSON of finished random walks through a small vocabulary, in which rare tokens are common."""

    def walk(schema, form, count):
        replies = text("random_replies", folder=tmp_path, schema=schema, form=form, count=count)
        assert len(replies) > count / 2
        for reply in replies:
            assert not reply["dropped"] and bool(reply["calls"]) != bool(reply["content"]), reply
        return [value for reply in replies for value in [call[1] for call in reply["calls"]] or [reply["content"]]]

    return walk


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_random_walks_are_valid(random_values, name, form):
    values = random_values(SCHEMAS[name], form, 12)
    assert len(set(values)) > 3
    for value in values:
        validate(value, SCHEMAS[name])


def random_pattern(rng, depth):
    atom = rng.choice(["a", "1", r"\d", '["b]', r"\\", "é"])
    if depth > 0 and rng.random() < 0.6:
        branches = ["".join(random_pattern(rng, depth - 1) for _ in range(2)) for _ in range(rng.randint(1, 2))]
        atom = f"({'|'.join(branches)})"
    return atom + rng.choice(["", "", "?", "?", "+", "*", "{2}", "{0,2}", "{2,}"])


@pytest.mark.parametrize("form", ["content", "m3"])
def test_random_patterns_are_matched(random_values, form):
    rng = random.Random(0)
    for _ in range(60):
        schema = record(value=string(pattern=f"^{random_pattern(rng, 1)}{random_pattern(rng, 1)}$"))
        for value in random_values(schema, form, 6):
            validate(value, schema)


def test_random_searches_are_matched(random_values):
    rng = random.Random(0)
    for _ in range(30):
        start, end = rng.choice([("^", ""), ("", '"?$'), ("", "\\S*")])
        schema = record(
            value=string(pattern=start + rng.choice([r"\S", r"\D+", "[^a]{2,}"]) + rng.choice(["a?", ".", "|.."]) + end)
        )
        for value in random_values(schema, "content", 6):
            validate(value, schema)


def random_schema(rng, depth):
    low, size = rng.randrange(-30, 30), rng.randrange(4)
    leaves = [
        string(),
        string(minLength=size, maxLength=size + rng.randrange(12)),
        string(pattern="^[1a]+$"),
        integer(),
        integer(minimum=low, maximum=low + rng.randrange(200)),
        number(exclusiveMinimum=low / 8, exclusiveMaximum=low / 8 + 1.5),
        {"type": rng.sample(["string", "number", "boolean", "null", "array"], 2)},
        {"enum": rng.sample(["a", "1", "null", "", 1, 2.5, True, None], 3)},
    ]
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(leaves)
    a, b = (random_schema(rng, depth - 1) for _ in range(2))
    return rng.choice(
        [array(a, minItems=size // 2, maxItems=2), record(["a", "b"][: size % 3], a=a, b=b), {"anyOf": [a, b]}]
    )


@pytest.mark.parametrize("form", ["content", "m3"])
def test_random_schemas_are_enforced_or_refused(random_values, form):
    rng, refusals = random.Random(0), []
    for _ in range(60):
        schema = record(value=random_schema(rng, 3))
        try:
            for value in random_values(schema, form, 4):
                validate(value, schema)
        except RefusedError as error:
            refusals.append(str(error))
    assert len(refusals) <= (15 if form == "m3" else 0)
    assert all("`anyOf` cannot be enforced" in refusal for refusal in refusals), refusals


@pytest.mark.parametrize(
    "schema",
    [
        array(integer()) | {"uniqueItems": True},
        array(integer()) | {"contains": {"const": 1}},
        number(multipleOf=0.1),
        string(pattern="^(?!a)"),
        string(format="duration", maxLength=20),
        {"not": string()},
        {"then": integer(), "if": number()},
        {"oneOf": [integer(), number()]},
        {"patternProperties": {"^a": integer()}},
        {"propertyNames": string(maxLength=2)},
        {"dependentRequired": {"a": ["b"]}},
        {"minProperties": 2},
        {"$ref": "other.json"},
    ],
    ids=lambda schema: list(schema)[-1],
)
def test_a_keyword_that_cannot_be_enforced_is_named(random_values, schema):
    for form in FORMS:
        with pytest.raises(RefusedError, match=f"`{list(schema)[-1]}`".replace("$", r"\$")):
            random_values(record(a=schema), form, 1)


@pytest.fixture(scope="module")
def server(m3_tokenizer, tmp_path_factory):
    """M3's vocabulary and template, with random weights."""
    folder = shutil.copytree(m3_tokenizer, tmp_path_factory.mktemp("constrained") / "model")
    shape = m3_text(hidden=32, heads=4, moe=(0,)) | {"vocab_size": 200064, "eos_token_id": 200020}
    write_m3(folder, Layout(text=shape), seed=0)
    with serve(folder, "--max-model-len", 4096) as running:
        yield running


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Go."}]} | fields)


def tool(name, schema, **more):
    return {"type": "function", "function": {"name": name, "parameters": schema} | more}


def test_200_replies_of_a_random_model_are_valid(server):
    # Among 200,000 tokens, the few that end a string, a list or a reply need help.
    nudges = {'"': 18, "]": 18, "}": 18, ">": 18, NS: 18, "</": 18, "[e~[": 30}
    bias = {server.post("/tokenize", prompt=text)["tokens"][0]: nudge for text, nudge in nudges.items()}
    names = [name for name in SCHEMAS if name not in ("formats", "counted")]

    def finished_reply(seed):
        name, mode = names[seed % len(names)], ["enabled", "disabled", "adaptive"][seed // len(names) % 3]
        schema, as_content = SCHEMAS[name], seed // len(names) % 2 == 0
        if as_content:
            fields = {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}}
        else:
            choice = "required" if seed % 2 else {"type": "function", "function": {"name": name}}
            fields = {
                "tools": [tool(name, schema, strict=seed % 4 < 2)],
                "tool_choice": choice,
                "parallel_tool_calls": False,
            }
        response = chat(
            server,
            seed=seed,
            max_tokens=300,
            top_p=1,
            logit_bias=bias,
            thinking={"type": mode},
            thinking_token_budget=6,
            **fields,
        )
        assert response.status_code == 200, response.text
        choice = response.json()["choices"][0]
        if choice["finish_reason"] == "length":
            return None
        message = choice["message"]
        validate(message["content"] if as_content else message["tool_calls"][0]["function"]["arguments"], schema)
        return name, mode, as_content

    with ThreadPoolExecutor(16) as pool:
        finished = [kind for kind in pool.map(finished_reply, range(220)) if kind]
    assert len(finished) >= 200
    assert len({kind[1:] for kind in finished}) == 6
    assert {kind[0] for kind in finished} == set(names)


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(server):
    schema = record(tags=array({"enum": ["a"]}, uniqueItems=True, minItems=1, maxItems=2))
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "thinking": {"type": "disabled"}}
    refusal = chat(server, tools=[tool("f", schema, strict=True)], **fields)
    assert refusal.status_code == 400
    assert "tool `f`: `uniqueItems` cannot be enforced" in refusal.json()["error"]["message"]
    (call,) = chat(server, tools=[tool("f", schema)], **fields).json()["choices"][0]["message"]["tool_calls"]
    assert set(json.loads(call["function"]["arguments"])["tags"]) == {"a"}


def test_completions_take_a_regex(server):
    answer = server.post("/v1/completions", prompt="Go.", n=3, structured_outputs={"regex": r"\d{3}-(on|off)"})
    for choice in answer["choices"]:
        validate(json.dumps(choice["text"]), string(pattern=r"^\d{3}-(on|off)$"))


def test_forcing_the_call_that_a_model_would_make_changes_no_token(rehearsed):
    dialogue = rehearsed.dialogues["nested_tool_call"]
    answer = chat(rehearsed, **dialogue["request"] | {"temperature": 0, "tool_choice": "required"}).json()
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == dialogue["reply"]["tool_calls"][0]["arguments"]
    assert answer["usage"]["completion_tokens"] == len(dialogue["output_ids"])
