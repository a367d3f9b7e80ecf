"""/v1/messages, with the official client."""

import functools
import json
import random
import threading

import anthropic
import jsonschema
import pytest
from harness import both_ways
from scripted import NS, scripted, tool_block

USER = [{"role": "user", "content": "Go on."}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CALLED = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "wait", "input": {}}]}


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"name": name, "input_schema": schema}


TOOLS = [tool("write", filename="string", content="string"), tool("wait", seconds="integer")]


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(content, call_id="1", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


@functools.cache
def client_at(url, api_key):
    return anthropic.Anthropic(base_url=url, api_key=api_key, max_retries=0, timeout=120)


def client_of(server, api_key="none"):
    return client_at(server.url, api_key)


def ask(server, stream, messages=USER, max_tokens=100_000, **fields):
    """The message, as the client puts it together."""
    request = dict(model="claude-any", messages=messages, max_tokens=max_tokens, extra_body={"temperature": 0} | fields)
    if not stream:
        return client_of(server).messages.create(**request)
    with client_of(server).messages.stream(**request) as events:
        return events.get_final_message()


def summary(message):
    said = {"thinking": lambda b: b.thinking, "text": lambda b: b.text, "tool_use": lambda b: (b.name, b.input)}
    return [(block.type, said[block.type](block)) for block in message.content]


def fed_back(message):
    """The turns that a client adds to its history."""
    results = [result("ok", block.id) for block in message.content if block.type == "tool_use"]
    return [{"role": "assistant", "content": message.content}, user(*results or [text("Thanks.")])]


def prompt_of(server, messages=USER, **fields):
    server.will_say("Fine.")
    ask(server, False, messages, **fields)
    return server.turns[0].prompt


def raw_events(server, **fields):
    """Yields what is on the wire, which the client would tidy."""
    body = dict(model="", messages=USER, max_tokens=100_000, stream=True) | fields
    with server.http.stream("POST", "/v1/messages?beta=true", json=body) as response:
        lines = filter(None, response.iter_lines())
        for name in lines:
            event = json.loads(next(lines).removeprefix("data: "))
            assert name == f"event: {event['type']}"
            yield event


def translated(request):
    """A chat completion's request, in Anthropic's words."""
    fields = {"messages": []}
    for message in request["messages"]:
        if message["role"] == "system":
            fields["system"] = message["content"]
        elif message["role"] == "tool":
            fields["messages"].append(user(result(message["content"], message["tool_call_id"])))
        elif message["role"] == "assistant":
            blocks = [
                dict(type="thinking", thinking=message["reasoning_content"], signature=""),
                text(message["content"]),
            ]
            for call in message["tool_calls"]:
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                blocks.append(dict(type="tool_use", id=call["id"], name=name, input=arguments))
            fields["messages"].append({"role": "assistant", "content": blocks})
        else:
            fields["messages"].append(message)
    functions = [entry["function"] for entry in request.get("tools", [])]
    fields["tools"] = [
        dict(name=f["name"], description=f["description"], input_schema=f["parameters"]) for f in functions
    ]
    if mode := request.get("chat_template_kwargs", {}).get("thinking_mode"):
        fields["thinking"] = {"type": mode} | ({"budget_tokens": 1024} if mode == "enabled" else {})
    return fields


@both_ways
def test_rehearsed_dialogues_give_their_replies_and_render_back_to_their_tokens(rehearsed, m3, stream):
    for name, dialogue in rehearsed.dialogues.items():
        request, reply = translated(dialogue["request"]), dialogue["reply"]
        message = ask(rehearsed, stream, **request)
        expected = [("thinking", reply["reasoning"]), ("text", reply["content"])]
        expected += [("tool_use", (call["name"], call["arguments"])) for call in reply["tool_calls"]]
        assert summary(message) == [block for block in expected if block[1]], name
        assert (message.model, message.stop_reason) == ("m3", "tool_use" if reply["tool_calls"] else "end_turn")
        counted = client_of(rehearsed).messages.count_tokens(model="claude-any", **request)
        assert message.usage.input_tokens == counted.input_tokens == len(dialogue["prompt_ids"])
        assert message.usage.output_tokens == len(dialogue["output_ids"])
        assert (message.usage.output_tokens_details.thinking_tokens > 0) == bool(reply["reasoning"])

        prompt_of(m3, **request | {"messages": request["messages"] + fed_back(message)})
        generated = dialogue["prompt_ids"] + dialogue["output_ids"]
        assert m3.turns[0].prompt_ids[: len(generated)] == generated, name


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_random_replies_are_the_same_both_ways_and_render_back(m3, display):
    rng = random.Random(display)
    request = dict(tools=TOOLS, thinking={"type": "adaptive", "display": display})

    def words(*more):
        return "".join(
            rng.choices(["a", " ", "\n", '"', "\\", "é", "🪱", "007", "\n\ndata: ", *more], k=rng.randrange(5))
        )

    for _ in range(25):
        reasoning, content = words(), words("</mm:think>")
        calls = [("write", {"filename": words(), "content": words("</mm:think>")}) for _ in range(rng.randrange(3))]
        reply = (f"<mm:think>{reasoning}" if reasoning else "") + "</mm:think>" + content
        m3.will_say(*[reply + (tool_block(*calls) if calls else "")] * 2, "")
        whole, streamed = (ask(m3, stream, **request) for stream in (False, True))
        expected = [("thinking", "" if display == "omitted" else reasoning)] * bool(reasoning)
        expected += [("text", content)] * bool(content) + [("tool_use", call) for call in calls]
        assert summary(whole) == summary(streamed) == expected
        assert whole.usage == streamed.usage
        ask(m3, False, USER + fed_back(rng.choice([whole, streamed])), **request)
        first, _, later = m3.turns
        assert later.prompt.startswith(first.prompt + first.reply + "[e~[")


def test_the_order_of_events(server):
    server.will_say("<mm:think>Hm</mm:think>So." + tool_block(("wait", {}), ("wait", {"seconds": 1})) + "Soon.")
    steps = []
    for event in raw_events(server, tools=TOOLS):
        step = (event.get("index"), (event.get("content_block") or event.get("delta", {})).get("type", event["type"]))
        steps += [step] * (step not in steps[-1:])
    call = ["tool_use", "input_json_delta"]
    blocks = [
        ["thinking", "thinking_delta", "signature_delta"],
        ["text", "text_delta"],
        call,
        call,
        ["text", "text_delta"],
    ]
    inner = [(index, kind) for index, kinds in enumerate(blocks) for kind in [*kinds, "content_block_stop"]]
    assert steps == [(None, "message_start"), *inner, (None, "message_delta"), (None, "message_stop")]


def test_pings_fill_a_long_prefill():
    pinged = threading.Event()
    with scripted(lambda _: "Late." if pinged.wait(60) else "", silent_ms=10) as slow:
        types = []
        for event in raw_events(slow):
            types.append(event["type"])
            if types.count("ping") == 2:
                pinged.set()
    assert types[:3] == ["message_start", "ping", "ping"] and types[-1] == "message_stop"


def test_a_cut_call_arrives_as_it_is_made_and_its_block_never_stops(server):
    server.will_say(tool_block(("write", {"content": "x" * 3000})))
    events = list(raw_events(server, tools=TOOLS, max_tokens=2100))
    assert "".join(event.get("delta", {}).get("partial_json", "") for event in events).count("x") > 2000
    assert "content_block_stop" not in [event["type"] for event in events]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


@both_ways
def test_the_clients_tool_runner_never_runs_a_cut_or_dropped_call(server, stream):
    ran = []

    @anthropic.beta_tool
    def wait(seconds: int = 0, minutes: int = 0) -> str:
        """Waits."""
        ran.append((seconds, minutes))
        return "ok"

    def run(reply, max_tokens=1000, **fields):
        server.will_say(reply, "Done.")
        request = dict(model="", messages=USER, max_tokens=max_tokens, tools=[wait], stream=stream)
        return client_of(server).beta.messages.tool_runner(**request, **fields).until_done()

    block = tool_block(("wait", {"seconds": 12, "minutes": 3}))
    for budget in range(block.index("<invoke"), block.index("</invoke>") + 8, 9):
        message = run(block, budget)
        assert message.stop_reason == "max_tokens" and (stream or not message.content)
    assert run(block, stop_sequences=["<minutes>"]).stop_reason == "stop_sequence"
    assert not ran

    unfinished = tool_block(("wait", {"seconds": 1})) + block[: block.index(f"{NS}</minutes>")]
    if stream:
        with pytest.raises(anthropic.APIStatusError, match="left a tool call unfinished"):
            run(unfinished)
    else:
        run(unfinished)
    assert ran == ([] if stream else [(1, 0)])


@both_ways
def test_stop_sequences_and_a_limit_of_one_call(server, stream):
    server.will_say("One. Two. Three.", tool_block(("wait", {"seconds": 1}), ("wait", {})))
    message = ask(server, stream, stop_sequences=["Four", " Three"])
    assert (summary(message), message.stop_reason, message.stop_sequence) == (
        [("text", "One. Two.")],
        "stop_sequence",
        " Three",
    )
    message = ask(server, stream, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert (summary(message), message.stop_reason) == ([("tool_use", ("wait", {"seconds": 1}))], "tool_use")


@both_ways
def test_the_output_limit_is_cut_to_fit_and_an_overflow_has_anthropics_words(stream):
    with scripted(lambda _: "a" * 100, max_model_len=64) as small:
        message = ask(small, stream)
        assert (message.stop_reason, message.usage.input_tokens + message.usage.output_tokens) == ("max_tokens", 64)
        long = [user(text("a" * 100))]
        assert client_of(small).messages.count_tokens(model="", messages=long).input_tokens > 100
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 1\d\d tokens > 64 maximum"):
            ask(small, stream, long)


@both_ways
def test_a_limit_of_zero_only_reads_the_prompt(rehearsed, stream):
    message = ask(rehearsed, stream, max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)


def test_the_billing_line_and_later_system_messages_keep_the_prefix(m3):
    def system(nonce):
        return [text(f"x-anthropic-billing-header: cch={nonce};"), text("Be brief."), text("Be kind.")]

    first = prompt_of(m3, system=system(1))
    assert "developer\nBe brief.\n\nBe kind.[e~[" in first and "billing" not in first
    assert prompt_of(m3, system="x-anthropic-billing-header: cch=3;\nBe brief.\n\nBe kind.") == first
    history = [*USER, {"role": "assistant", "content": "Fine."}, *USER, {"role": "system", "content": "It is late."}]
    later = prompt_of(m3, history, system=system(2))
    assert later.startswith(first) and "It is late." in later.removeprefix(first)


def test_a_passing_system_message_lasts_until_the_next_user_message(server):
    history = [*USER, {"role": "system", "content": "Just now.", "clear_at": "next_user_message"}]
    assert "Just now." in prompt_of(server, history)
    assert "Just now." not in prompt_of(server, [*history, {"role": "assistant", "content": "Fine."}, *USER])


def test_the_latest_effort_reaches_the_template(m31_tokenizer):
    with scripted(folder=m31_tokenizer) as flash:
        assert "<effort>low" in prompt_of(flash, output_config={"effort": "low"})
        raised = [*USER, {"role": "system", "content": [], "output_config": {"effort": "max"}}]
        assert "<effort>max" in prompt_of(flash, raised, output_config={"effort": "low"})


@both_ways
def test_a_final_assistant_message_is_continued(m3, stream):
    m3.will_say("B)")
    message = ask(m3, stream, [*USER, {"role": "assistant", "content": "It is ("}])
    assert m3.turns[0].prompt.endswith("ai\n</mm:think>It is (") and summary(message) == [("text", "B)")]
    assert prompt_of(m3, [*USER, {"role": "assistant", "content": ""}]) == prompt_of(m3)


def test_results_follow_their_calls_in_order_and_show_errors(m3):
    second = {"role": "assistant", "content": [CALLED["content"][0] | {"id": "2"}]}
    results = user(text("Hurry."), result([text("late")], "2", is_error=True), result("early"))
    assert "<response>early</response>\n<response>Error: late</response>[e~[\n]~b]user\nHurry.[e~[" in prompt_of(
        m3, [*USER, CALLED, second, results], tools=TOOLS
    )


def test_a_deferred_tool_is_described_where_it_is_loaded(m3):
    deferred = tool("lookup", code="string") | {"defer_loading": True, "description": "Finds an agent."}
    first = prompt_of(m3, tools=[deferred, *TOOLS])
    assert first == prompt_of(m3, tools=TOOLS)
    reference = {"type": "tool_reference", "name": "lookup"}
    by_result = [CALLED, user(result([{"type": "tool_reference", "tool_name": "lookup"}]))]
    by_system = [
        CALLED,
        user(result("")),
        {"role": "system", "content": [{"type": "tool_addition", "tool": reference}]},
    ]
    for loading in (by_result, by_system):
        m3.will_say(tool_block(("lookup", {"code": "7"})))
        message = ask(m3, False, USER + loading, tools=[deferred, *TOOLS])
        assert summary(message) == [("tool_use", ("lookup", {"code": "7"}))]  # a string, as only its schema says
        assert m3.turns[0].prompt.startswith(first) and "Finds an agent." in m3.turns[0].prompt
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "Finds an agent." in prompt_of(m3, tools=[deferred, hosted_search, *TOOLS])


def test_what_only_anthropic_can_run_or_read_is_left_out_and_logged(server):
    foreign = [
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": []},
    ]
    plain, mixed = ([*USER, {"role": "assistant", "content": [*more, text("So.")]}, *USER] for more in ([], foreign))
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    expected = prompt_of(server, plain, tools=TOOLS)
    assert prompt_of(server, mixed, tools=[WEB_SEARCH, *TOOLS], context_management=edits) == expected
    for logged in ('ignored "web_search_20250305"', "does not see 3 of the blocks", "Ignored `context_management`"):
        assert logged in server.log


@pytest.mark.parametrize(("block", "kind"), [(IMAGE, "image"), (PDF, "PDF")])
def test_only_an_image_or_pdf_in_the_last_turn_is_refused(server, block, kind):
    shown = user(text("See:"), block)
    for rest in ([], [{"role": "assistant", "content": "It shows"}]):
        with pytest.raises(anthropic.BadRequestError, match=rf"Could not process {kind}: `messages\[0\].content\[1\]`"):
            ask(server, False, [shown, *rest])
    for messages in ([shown, *USER], [*USER, CALLED, user(result([block]))]):
        assert f"[{kind} omitted]" in prompt_of(server, messages)
    assert f"{kind} omitted" in server.log


def test_documents_of_text_are_shown(server):
    plain = {
        "type": "document",
        "title": "Tides",
        "source": {"type": "text", "media_type": "text/plain", "data": "Low"},
    }
    found = {"type": "search_result", "source": "almanac", "title": "Moon", "content": [text("Full"), text("New")]}
    assert (
        "<document>\ntitle: Tides\nLow\n</document>\n<search_result>\nsource: almanac\ntitle: Moon\nFull\nNew\n"
    ) in prompt_of(server, [user(plain, found)]).replace("\n\n", "\n")


SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}, "side": {"enum": ["left", "right"]}},
    "required": ["sure", "side"],
    "additionalProperties": False,
}


@both_ways
def test_rules_bind_a_model_that_would_say_something_else(rehearsed, stream):
    request = translated(rehearsed.dialogues["thinking_enabled"]["request"]) | {"max_tokens": 300}
    message = ask(rehearsed, stream, **request, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert [block.type for block in message.content] == ["thinking", "text"]
    jsonschema.validate(json.loads(message.content[1].text), SCHEMA)

    message = ask(rehearsed, stream, **request | {"thinking": {"type": "enabled", "budget_tokens": 2}})
    assert message.content[0].thinking == "Twelve"

    tools = [{"name": name, "input_schema": SCHEMA, "strict": True} for name in ("turn", "lean")]
    for choice in ({"type": "any"}, {"type": "tool", "name": "lean"}):
        forced = dict(tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
        message = ask(rehearsed, stream, **request | forced | {"thinking": {"type": "disabled"}})
        (call,) = message.content
        assert message.stop_reason == "tool_use" and call.name == choice.get("name", call.name)
        jsonschema.validate(call.input, SCHEMA)

    calling = translated(rehearsed.dialogues["parallel_tool_calls"]["request"])
    message = ask(rehearsed, stream, **calling, tool_choice={"type": "none"}, max_tokens=60)
    assert [block.type for block in message.content] == ["thinking", "text"]


REMOVAL = {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "wait"}}]}
FORMAT = {"format": {"type": "json_schema", "schema": SCHEMA}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(max_tokens=None), "`max_tokens` is required"),
        (dict(messages=[]), "`messages` is empty"),
        (dict(messages=[{"role": "tool", "content": ""}]), r"messages\[0\].role"),
        (dict(messages=[{"role": "user", "content": 3}]), "a string or a list of blocks"),
        (dict(messages=[user({"type": "audio"})]), "has the type audio"),
        (dict(messages=[user(*CALLED["content"])]), "has the type tool_use"),
        (dict(messages=[user(PDF | {"citations": {"enabled": True}})]), "citations"),
        (dict(messages=[*USER, CALLED]), "ends with a `tool_use`"),
        (dict(messages=[*USER, {"role": "assistant", "content": "{"}], output_config=FORMAT), "a whole reply"),
        (dict(output_config={"format": {"type": "json_schema"}}), "output_config.format.schema"),
        (dict(thinking={"type": "on"}), "thinking.type"),
        (dict(tools=[{"name": "wait"}]), "input_schema"),
        (dict(tools=TOOLS * 2), "must be unique"),
        (dict(tools=[{"type": "bash_20250124", "name": "bash"}]), "Give it an `input_schema`"),
        (dict(tools=TOOLS, tool_choice={"type": "tool", "name": "read"}), "not in `tools`"),
        (dict(tools=TOOLS, tool_choice={"type": "tool", "name": "wait"}, messages=[*USER, REMOVAL]), "has removed"),
        (dict(tools=[WEB_SEARCH, *TOOLS], tool_choice={"type": "tool", "name": "web_search"}), "forces the hosted"),
        (dict(tools=[WEB_SEARCH], tool_choice={"type": "any"}), "only hosted tools"),
    ],
)
def test_a_bad_request_gets_a_status_even_when_streamed(server, fields, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as refusal:
        ask(server, True, **fields)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_key_comes_as_x_api_key():
    with scripted(api_keys=["right"]) as locked:
        assert client_of(locked, "right").messages.count_tokens(model="", messages=USER).input_tokens > 0
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            ask(locked, False)
    assert refusal.value.body["error"]["type"] == "authentication_error"
