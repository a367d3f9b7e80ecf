"""/v1/responses, with the official client."""

import json
import random
import time
from typing import Literal

import openai
import pydantic
import pytest
from harness import both_ways
from openai.types.responses import Response, ResponseStreamEvent
from scripted import NS, scripted, tool_block
from test_replies import qwen_like

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
USER = {"role": "user", "content": "Go on."}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
SECONDS = {"type": "object", "properties": {"seconds": {"type": "integer"}}}
WAIT = {"type": "function", "name": "wait", "parameters": SECONDS}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
CLOCK = {"type": "namespace", "name": "clock", "description": "Keeps time.", "tools": [WAIT, PATCH]}
TOOLS = [WAIT, PATCH, CLOCK, {"type": "web_search"}]


def responses_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.http, max_retries=0).responses


def text_of(item):
    return (
        "".join(part["text"] for part in item["content"])
        if "content" in item
        else item.get("input", item.get("arguments"))
    )


def events_of(server, input="Go on.", **fields):
    """What the client's stream helper gives, checked against the client's types and the final response."""
    with responses_of(server).stream(model="any", input=input, extra_body=fields) as stream:
        events = [event.to_dict(warnings=False) for event in stream]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    ids, texts, done = [], [], []
    for event in events:
        EVENT.validate_python(event)
        if event["type"] == "response.output_item.added":
            ids.append(event["item"]["id"])
            texts.append(text_of(event["item"]))
        if "output_index" in event:
            assert (event["output_index"], event.get("item_id") or event["item"]["id"]) == (len(ids) - 1, ids[-1])
        if "delta" in event:
            texts[-1] += event["delta"]
        elif event["type"].endswith(".done"):
            whole = text_of(event["item"]) if "item" in event else event.get("part", event).get("text")
            assert (text_of(event) if whole is None else whole) == texts[-1]
            done += [event["item"]] if "item" in event else []
    assert [(item["id"], text_of(item)) for item in events[-1]["response"]["output"]] == [
        (item["id"], text_of(item)) for item in done
    ]
    return events


def ask(server, stream, input="Go on.", **fields):
    if stream:
        return Response.model_validate(events_of(server, input, **fields)[-1]["response"])
    return Response.model_validate(responses_of(server).create(model="any", input=input, extra_body=fields).to_dict())


def summary(response):
    """Each item's type or tool, and its text or arguments."""
    return [
        (
            "/".join(filter(None, [item.get("namespace"), item.get("name", item["type"])])),
            json.loads(item["arguments"]) if "arguments" in item else text_of(item),
        )
        for item in response.to_dict()["output"]
    ]


def fed_back(response):
    """Its items, and a result for each of its calls."""
    items = [item.to_dict() for item in response.output]
    calls = [item for item in items if "call_id" in item]
    return items + [dict(type=f"{call['type']}_output", call_id=call["call_id"], output="Done.") for call in calls]


def as_items(message):
    if message["role"] == "tool":
        return [dict(type="function_call_output", call_id=message["tool_call_id"], output=message["content"])]
    items = [dict(role=message["role"], content=message["content"])]
    if reasoning := message.get("reasoning_content"):
        items.insert(0, dict(type="reasoning", summary=[], content=[dict(type="reasoning_text", text=reasoning)]))
    calls = message.get("tool_calls", [])
    return items + [dict(type="function_call", call_id=call["id"], **call["function"]) for call in calls]


def offered_tools(prompt):
    listed = prompt.removeprefix("<|start|>tools ").split("<|end|>")[0]
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(listed)}


@both_ways
def test_rehearsed_dialogues_give_their_replies(rehearsed, stream):
    for name, dialogue in rehearsed.dialogues.items():
        request, reply = dialogue["request"], dialogue["reply"]
        response = ask(
            rehearsed,
            stream,
            [item for message in request["messages"] for item in as_items(message)],
            tools=[{"type": "function", **tool["function"]} for tool in request.get("tools", [])],
            chat_template_kwargs=request.get("chat_template_kwargs"),
            temperature=0,
        )
        texts = [("reasoning", reply["reasoning"]), ("message", reply["content"])]
        calls = [(call["name"], call["arguments"]) for call in reply["tool_calls"]]
        assert summary(response) == [pair for pair in texts if pair[1]] + calls, name
        assert (response.status, response.model) == ("completed", "m3")
        usage = response.usage
        assert (usage.input_tokens, usage.output_tokens) == (len(dialogue["prompt_ids"]), len(dialogue["output_ids"]))
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        assert (usage.output_tokens_details.reasoning_tokens > 0) == bool(reply["reasoning"]), name


@both_ways
def test_random_replies_come_back_as_items_and_render_to_their_tokens(m3, stream):
    draw = random.Random(stream)

    def text(*more):
        pieces = [" ", "\n", '"', "\\", "\\u", "\x01", "é", "🪱", "007", "null", "{", "word", *more]
        return "".join(draw.choices(pieces, k=draw.randint(1, 6)))

    history, generated = [USER], []
    for _ in range(25):
        reasoning, content = (draw.choice(["", words]) for words in (text(), text() + text("</mm:think>")))
        names = draw.choices(["wait", "patch", "clock/wait", "clock/patch"], k=draw.randint(0 if content else 1, 3))
        calls = [(name, {"seconds": 7} if "wait" in name else draw.choice(["", text("<filename>")])) for name in names]
        invokes = [(name.replace("/", "__"), value if "wait" in name else {"input": value}) for name, value in calls]
        thought = f"<mm:think>{reasoning}" if reasoning else ""
        m3.will_say(f"{thought}</mm:think>{content}{tool_block(*invokes) if calls else ''}")

        response = ask(m3, stream, history, tools=TOOLS, instructions="Be brief.")
        assert (
            summary(response) == [pair for pair in [("reasoning", reasoning), ("message", content)] if pair[1]] + calls
        )
        assert m3.turns[0].prompt_ids[: len(generated)] == generated
        generated = m3.turns[0].prompt_ids + m3.turns[0].reply_ids
        history += fed_back(response) + draw.choice([[], [USER], [{"role": "developer", "content": "Mind."}]])
        history += [] if calls else [USER]


def test_text_after_a_call_stays_in_its_turn_and_results_follow_their_calls(m3):
    m3.will_say("</mm:think>Both." + tool_block(("wait", {}), ("patch", {"input": "x"})) + "There.", "Fine.")
    *items, first, second = fed_back(response := ask(m3, True, tools=TOOLS))
    assert [name for name, _ in summary(response)] == ["message", "wait", "patch", "message"]
    ask(m3, False, [USER, *items, second | {"output": "2"}, first | {"output": [{"type": "input_text", "text": "1"}]}])
    assert "Both.There." in m3.turns[1].prompt
    assert "<response>1</response>\n<response>2</response>" in m3.turns[1].prompt


def test_instructions_lead_and_later_ones_stay_in_place(server):
    server.will_say("Fine.")
    said = [("developer", "B"), ("user", "C"), ("assistant", "D"), ("assistant", "E"), ("system", "F")]
    ask(server, False, [dict(role=role, content=text) for role, text in said], instructions="A")
    turns = ["system A\n\nB", "user C", "assistant D", "assistant E", "system F", "assistant "]
    assert server.turns[0].prompt == "<|end|>".join(f"<|start|>{turn}" for turn in turns)


def test_another_servers_reasoning_does_not_end_a_conversation(server):
    server.will_say("Fine.")
    summed_up = dict(type="reasoning", summary=[dict(type="summary_text", text="Gist")], encrypted_content="cipher")
    ask(server, False, [USER, summed_up, USER, summed_up | {"summary": []}, USER])
    assert "<mm:think>Gist</mm:think>" in server.turns[0].prompt and "cipher" not in server.turns[0].prompt
    assert "another server encrypted" in server.log


def test_the_model_sees_flat_functions_and_no_hosted_tool(server):
    server.will_say("Fine.")
    again = {"type": "namespace", "name": "functions", "description": "", "tools": [WAIT | {"description": "New."}]}
    ask(server, False, [dict(type="additional_tools", role="developer", tools=[again]), USER], tools=TOOLS)
    offered = offered_tools(server.turns[0].prompt)
    assert list(offered) == ["wait", "patch", "clock__wait", "clock__patch"]
    assert offered["wait"] == {"name": "wait", "description": "New.", "parameters": SECONDS}
    assert "Keeps time." in offered["clock__wait"]["description"]
    (parameter,) = offered["patch"]["parameters"]["properties"].values()
    assert parameter["type"] == "string" and "start: X" in parameter["description"]
    assert "web_search" in server.log


@both_ways
def test_a_call_that_fits_no_declaration_still_reaches_the_client(server, stream):
    server.will_say(tool_block(("other", {}), ("patch", {"path": "a", "input": "b"}), ("patch", {"text": "c"})))
    other, late, wrong = summary(ask(server, stream, tools=TOOLS))
    assert (other, late, json.loads(wrong[1])) == (("other", {}), ("patch", "b"), {"text": "c"})


def test_custom_input_is_unescaped_however_a_models_json_is_cut(tmp_path):
    text = 'a\\"\n\\u é🪱\x01'
    call = json.dumps({"name": "patch", "arguments": {"input": text}}, indent=1)
    with scripted(lambda _: f"<tool_call>\n{call}\n</tool_call>", qwen_like(tmp_path)) as qwen:
        qwen.pause = 0.002  # so that tokens arrive one by one
        assert summary(ask(qwen, True, tools=TOOLS)) == [("patch", text)]


@pytest.mark.parametrize("name", ["patch", "other"])
def test_an_argument_arrives_before_it_ends(server, name):
    # The call never ends, so whatever of it arrives was not held back.
    server.will_say(f'{NS}<tool_call>\n{NS}<invoke name="{name}">{NS}<input>' + "x" * 2000)
    other = {"type": "function", "name": "other", "parameters": {"properties": {"input": {"type": "string"}}}}
    events = events_of(server, tools=[PATCH, other])
    assert "".join(event.get("delta", "") for event in events).count("x") > 1990


@pytest.mark.parametrize(
    "call", [("wait", {"seconds": 12}), ("patch", {"input": "rm -r a/b"})], ids=lambda call: call[0]
)
def test_no_client_can_run_a_cut_call(server, call):
    reply = "Now." + tool_block(call)
    for budget in range(len(f"Now.{NS}<tool_call>"), reply.index("</invoke>") + 8, 5):
        server.will_say(reply, reply)
        assert summary(ask(server, False, tools=TOOLS, max_output_tokens=budget)) == [("message", "Now.")]
        events = events_of(server, tools=TOOLS, max_output_tokens=budget)
        assert events[-1]["type"] == "response.incomplete"
        assert [item["type"] for item in events[-1]["response"]["output"]] == ["message"]
        assert not any(event["type"].endswith(("arguments.done", "input.done")) for event in events)


@both_ways
def test_a_call_after_a_dropped_one_is_whole(server, stream):
    broken = f'{NS}<tool_call>\n{NS}<invoke name="patch">{NS}<input>half{NS}</tool_call>'
    server.will_say(broken + tool_block(("wait", {"seconds": 1})))
    assert summary(ask(server, stream, tools=TOOLS)) == [("wait", {"seconds": 1})]


@both_ways
def test_the_output_limit_is_cut_to_the_context(stream):
    with scripted(lambda _: "x" * 100, max_model_len=64) as small:
        response = ask(small, stream, max_output_tokens=100_000)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.total_tokens, response.output[0].status) == (64, "incomplete")


def test_an_overflow_is_a_status_or_a_failed_stream():
    with scripted(max_model_len=64) as small:
        for stream, error in [(False, openai.BadRequestError), (True, openai.APIError)]:
            with pytest.raises(error, match="maximum context length is 64") as refusal:
                ask(small, stream, "a" * 64)
            assert refusal.value.code == "context_length_exceeded"
        last = small.http.post("/v1/responses", json=dict(input="a" * 64, stream=True)).text.split("data: ")[-1]
    failed = json.loads(last)
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_long_prefill_is_filled_with_events():
    with (
        scripted(lambda _: time.sleep(0.3) or "Late.", silent_ms=20) as slow,
        responses_of(slow).stream(model="any", input="Go on.") as stream,
    ):
        types = [event.type for event in stream]
        assert stream.get_final_response().output_text == "Late."
    assert "keepalive" in types[: types.index("response.output_item.added")]


def test_effort_and_choices_reach_the_model(server):
    block = tool_block(("wait", {}), ("wait", {}))
    server.will_say("Plain.", block, block)
    ask(server, False, reasoning={"effort": "none"})
    assert server.turns[0].prompt.endswith("</mm:think>")
    assert summary(ask(server, True, tools=TOOLS, parallel_tool_calls=False)) == [("wait", {})]
    assert len({item.call_id for item in ask(server, True, tools=TOOLS).output}) == 2


# The scripted server replaces each token that a rule forbids.
def test_a_format_is_enforced_after_the_reasoning(server):
    class Verdict(pydantic.BaseModel):
        fine: Literal["yes"]

    server.will_say('<mm:think>Hm</mm:think>{"fine": "zzz"}', 'z"a": 1}')
    with responses_of(server).stream(model="any", input="Go on.", text_format=Verdict) as stream:
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_parsed) == ("Hm", Verdict(fine="yes"))
    response = ask(server, False, text={"format": {"type": "json_object"}}, reasoning={"effort": "none"})
    assert response.output_text != server.turns[1].reply


@pytest.mark.parametrize(
    ("fields", "allowed", "forbidden"),
    [
        (dict(tool_choice="required"), ("wait", {}), ("other", {})),
        (dict(tool_choice=dict(type="function", name="wait", namespace="clock")), ("clock/wait", {}), ("wait", {})),
        (dict(tools=[WAIT | {"strict": True}]), ("wait", {"seconds": 7}), ("wait", {"seconds": "soon"})),
    ],
    ids=["required", "named", "strict"],
)
def test_calls_can_be_forced_and_strict(m3, fields, allowed, forbidden):
    def passes(call, **rules):
        m3.will_say("</mm:think>" + tool_block((call[0].replace("/", "__"), call[1])))
        return summary(ask(m3, True, max_output_tokens=60, **dict(tools=TOOLS) | rules)) == [call]

    assert passes(forbidden) and passes(allowed, **fields) and not passes(forbidden, **fields)


def test_calls_can_be_forbidden(m3):
    m3.will_say("</mm:think>" + tool_block(("wait", {})))
    assert [name for name, _ in summary(ask(m3, True, tools=TOOLS, tool_choice="none"))] == ["message"]


def test_only_an_image_in_the_last_turn_is_refused(server):
    shown = {"role": "user", "content": [{"type": "input_text", "text": "See:"}, IMAGE]}
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[1\]` is an image"):
        ask(server, True, [shown])
    call = dict(type="function_call", call_id="1", name="wait", arguments="{}")
    for items in ([shown, USER], [USER, call, dict(type="function_call_output", call_id="1", output=[IMAGE])]):
        server.will_say("Fine.")
        ask(server, False, items)
        assert "[image omitted]" in server.turns[0].prompt


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(previous_response_id="resp_1"), "`previous_response_id` needs stored state"),
        (dict(conversation={"id": "conv_1"}), "`conversation` needs stored state"),
        (dict(prompt={"id": "pmpt_1"}), "`prompt` needs stored state"),
        (dict(background=True), "`background` needs stored state"),
        (dict(input=[{"id": "msg_1"}]), "`input[0]` refers to a stored item"),
        (dict(input=[{"type": "compaction"}]), "`input[0]` of the type compaction is not supported"),
        (dict(input=[{"role": "user", "content": [{"type": "input_file"}]}]), "Could not process PDF"),
        (dict(bad_words=["a"]), "bad_words"),
        (dict(input=[{"role": "tool", "content": ""}]), "`input[0].role` must be one of"),
        (dict(input=[dict(type="function_call", call_id="1", name="a", arguments="{")]), "is not valid JSON"),
        (dict(input=[]), "`input` is empty"),
        (dict(input=None), "`input` is required"),
        (dict(input=7), "a string or a list of items"),
        (dict(truncation="auto"), "`truncation` of auto is not supported"),
        (dict(context_management=[{"type": "compaction"}]), "`context_management` is not supported"),
        (dict(top_logprobs=2), "`top_logprobs` is not supported"),
        (dict(include=["message.output_text.logprobs"]), "for logprobs is not supported"),
        (dict(response_format={"type": "json_object"}), "in `text.format`"),
        (dict(text={"format": {"type": "json_schema"}}), "`text.format.schema` is required"),
        (dict(tools=TOOLS, tool_choice={"type": "web_search"}), "of the type web_search is not supported"),
        (dict(tools=TOOLS[-1:], tool_choice="required"), "forces the hosted web_search"),
        (dict(tools=TOOLS, tool_choice={"type": "function", "name": "read"}), "`read`, which is not in `tools`"),
        (dict(tools=[CLOCK, WAIT | {"name": "clock__wait"}]), "both `tools[1]` and an earlier tool"),
        (dict(tools=[CLOCK | {"tools": [CLOCK]}]), "`tools[0].tools[0].type` must be one of"),
        (dict(tools=[{"type": "function", "function": WAIT}]), "`tools[0].name` is required"),
        (dict(tools=[CLOCK | {"name": "a" * 257}]), "of 1 to 256 bytes"),
        (dict(max_output_tokens=0), "`max_output_tokens` must be"),
        (dict(reasoning={"effort": "some"}), "`reasoning.effort` must be"),
    ],
)
def test_what_cannot_be_honoured_gets_a_status_even_when_streamed(server, fields, message):
    answer = server.http.post("/v1/responses", json=dict(input="Go on.", stream=True) | fields)
    assert answer.status_code == 400 and message in answer.json()["error"]["message"]
