"""Reasoning and tool calls through /v1/chat/completions, with the official client."""

import json

import openai
import pytest
from harness import both_ways, dunlin, serve
from scripted import NS, scripted, tool_block
from test_tokenizer import qwen_form

USER = [{"role": "user", "content": "Go on."}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("write", filename="string", content="string"), tool("wait", seconds="integer")]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def ask(server, stream, messages=USER, **fields):
    """The choice and the usage, as the client puts them together."""
    completions = client_of(server).chat.completions
    request = dict(model="", messages=messages, temperature=0, extra_body=fields)
    if not stream:
        answer = completions.create(**request)
    else:
        with completions.stream(**request, stream_options={"include_usage": True}) as events:
            for _ in events:
                pass
            answer = events.current_completion_snapshot
    return answer.choices[0], answer.usage


def summary(choice):
    message = choice.message
    assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None)
    calls = [call.function for call in message.tool_calls or []]
    return {
        "reasoning": getattr(message, "reasoning", None),
        "content": message.content or None,
        "tool_calls": [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls],
        "finish_reason": choice.finish_reason,
    }


def deltas_of(server, **fields):
    chunks = client_of(server).chat.completions.create(model="", messages=USER, stream=True, extra_body=fields)
    return [chunk.choices[0].delta for chunk in chunks]


@both_ways
def test_rehearsed_dialogues_are_parsed_and_render_back_to_their_tokens(rehearsed, stream):
    for name, dialogue in rehearsed.dialogues.items():
        request = dialogue["request"]
        choice, usage = ask(rehearsed, stream, **request)
        assert summary(choice) == dialogue["reply"], name
        assert (usage.prompt_tokens, usage.completion_tokens) == tuple(
            len(dialogue[key]) for key in ("prompt_ids", "output_ids")
        )
        assert (usage.completion_tokens_details.reasoning_tokens > 0) == bool(dialogue["reply"]["reasoning"]), name

        history = [*request["messages"], choice.message.model_dump()]
        tokens = rehearsed.post("/tokenize", **request | {"messages": history})["tokens"]
        generated = dialogue["prompt_ids"] + dialogue["output_ids"]
        assert tokens[: len(generated)] == generated, name


@both_ways
def test_special_tokens_that_are_tags_are_text(m3_tokenizer, stream):
    arguments = {"filename": "007", "content": "<commit_message>true"}
    with scripted(lambda _: "</mm:think>a<filename>b]~b]" + tool_block(("write", arguments)), m3_tokenizer) as m3:
        for skip, content in [(None, "a<filename>b"), (True, "ab"), (False, "a<filename>b]~b]")]:
            reply = summary(ask(m3, stream, tools=TOOLS, skip_special_tokens=skip)[0])
            assert (reply["content"], reply["tool_calls"]) == (content, [{"name": "write", "arguments": arguments}])


@pytest.mark.parametrize("text", [tool_block(("wait", {"seconds": -(10**25) - 1})), "It ends at </mm:think>\nSee?"])
def test_long_integers_and_quoted_tags_survive_in_the_history(m3_tokenizer, text):
    reply = "</mm:think>" + text
    with scripted(lambda _: reply, m3_tokenizer) as m3:
        message = ask(m3, False, tools=TOOLS)[0].message
        ask(m3, False, [*USER, message.model_dump()], tools=TOOLS)
        assert m3.turns[1].prompt.startswith(m3.turns[0].prompt + reply)


def test_reasoning_may_come_back_inside_the_content(m3_tokenizer):
    with scripted(lambda _: "", m3_tokenizer) as m3:
        ask(m3, False, [*USER, {"role": "assistant", "content": "<mm:think>Hm</mm:think>So."}, *USER])
        assert "]~b]ai\n<mm:think>Hm</mm:think>So.[e~[" in m3.turns[0].prompt


@both_ways
def test_tags_quoted_in_the_prompt_do_not_open_reasoning(server, stream):
    server.will_say("Plain.", "Hm</mm:think>So.")
    quoting = [{"role": "user", "content": "What is <mm:think>"}]
    assert summary(ask(server, stream, quoting)[0])["content"] == "Plain."
    choice, usage = ask(server, stream, thinking={"type": "enabled"})
    assert (choice.message.reasoning, choice.message.content) == ("Hm", "So.")
    assert usage.completion_tokens_details.reasoning_tokens == len("Hm</mm:think>")


@both_ways
def test_reasoning_can_be_left_out(server, stream):
    server.will_say("<mm:think>Hm</mm:think>So.")
    reply = summary(ask(server, stream, include_reasoning=False)[0])
    assert (reply["reasoning"], reply["content"]) == (None, "So.")


@both_ways
def test_calls_have_their_own_ids_and_can_be_limited_to_one(server, stream):
    block = "<mm:think>Both" + tool_block(("wait", {"seconds": 1}), ("wait", {}))
    server.will_say(block, block, block)
    first, second = (ask(server, stream, tools=TOOLS)[0] for _ in range(2))
    assert [call["arguments"] for call in summary(first)["tool_calls"]] == [{"seconds": 1}, {}]
    assert len({call.id for choice in (first, second) for call in choice.message.tool_calls}) == 4
    only = summary(ask(server, stream, tools=TOOLS, parallel_tool_calls=False)[0])
    assert (len(only["tool_calls"]), only["finish_reason"]) == (1, "tool_calls")


def test_a_delta_has_one_kind_and_arguments_come_in_pieces(server):
    text = "é" * 1000
    server.will_say(
        "<mm:think>Hm</mm:think>So." + tool_block(("write", {"content": text}), ("other", {"a": [1] * 300}))
    )
    deltas = deltas_of(server, tools=TOOLS)
    assert all(sum(map(bool, [getattr(d, "reasoning", None), d.content, d.tool_calls])) <= 1 for d in deltas)
    for index, arguments in enumerate([{"content": text}, {"a": [1] * 300}]):
        head, *rest = pieces = [call for d in deltas for call in d.tool_calls or [] if call.index == index]
        assert head.id and head.type == "function" and head.function.name
        assert not any(piece.id or piece.function.name for piece in rest)
        assert all(5 <= len(piece.function.arguments) <= 200 for piece in pieces[:-1])
        assert json.loads("".join(piece.function.arguments for piece in pieces)) == arguments


def test_an_argument_arrives_before_it_ends(server):
    # The call never ends, so whatever of it arrives was not held back.
    server.will_say(f'{NS}<tool_call>\n{NS}<invoke name="write">{NS}<content>' + "x" * 2000)
    sent = "".join(call.function.arguments for d in deltas_of(server, tools=TOOLS) for call in d.tool_calls or [])
    assert sent.count("x") > 1990
    with pytest.raises(json.JSONDecodeError):
        json.loads(sent)


def test_no_client_can_run_a_cut_call(server):
    reply = "Now." + tool_block(("wait", {"seconds": 12}))
    for budget in range(len("Now.") + len(NS) + len("<tool_call>"), reply.index("</invoke>") + 8, 3):
        server.will_say(reply, reply)
        whole = summary(ask(server, False, tools=TOOLS, max_tokens=budget)[0])
        assert whole == {"reasoning": None, "content": "Now.", "tool_calls": [], "finish_reason": "length"}
        pieces = [call for d in deltas_of(server, tools=TOOLS, max_tokens=budget) for call in d.tool_calls or []]
        sent = "".join(piece.function.arguments for piece in pieces)
        assert not pieces or (sent.startswith("{") and not sent.endswith("}"))
    assert "Dropped a tool call" in server.log


def test_a_completion_is_not_parsed(server):
    server.will_say(reply := "<mm:think>a</mm:think>" + tool_block(("wait", {})))
    assert server.post("/v1/completions", prompt="a", max_tokens=500)["choices"][0]["text"] == reply


def test_only_an_image_in_the_last_turn_is_refused(server):
    shown = {"role": "user", "content": [{"type": "text", "text": "See:"}, IMAGE]}
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[1\]` is an image"):
        ask(server, False, [shown, {"role": "system", "content": "Be brief."}])
    call = {"id": "1", "type": "function", "function": {"name": "wait", "arguments": "{}"}}
    result = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": [IMAGE]}]
    for messages in ([shown, *USER], [*USER, *result], [*USER, result[0], result[1] | {"content": "ok"}, shown]):
        server.will_say("Fine.")
        ask(server, False, messages)
        assert "[image omitted]" in server.turns[0].prompt
    assert "image omitted" in server.log


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(tool_choice="required"), "there are no `tools`"),
        (dict(tools=TOOLS, tool_choice=tool("read")), "`read`, which is not in `tools`"),
        (dict(response_format={"type": "json_schema"}), "response_format.json_schema"),
        (dict(response_format={"type": "json_object"}, structured_outputs={"regex": "a"}), "only one constraint"),
        (dict(response_format={"type": "json_object"}, ignore_eos=True), "cannot go with a grammar"),
        (dict(response_format={"type": "json_object"}, continue_final_message=True), "the start of one"),
        (dict(structured_outputs={"jsn": {}}), "needs one of"),
        (dict(structured_outputs={"choice": []}), "is empty"),
        (dict(guided_json={"type": "object"}), "Give it in `structured_outputs`"),
        (dict(thinking_token_budget="many"), "thinking_token_budget"),
    ],
)
def test_bad_rules_get_a_status_even_when_streamed(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(server, True, **fields)


def test_an_overflow_has_openais_code():
    with scripted(max_model_len=64) as small, pytest.raises(openai.BadRequestError) as refusal:
        ask(small, True, [{"role": "user", "content": "a" * 64}])
    assert refusal.value.code == "context_length_exceeded"


def test_m31_thinks_when_told_to_although_its_template_ignores_the_mode(m31_tokenizer):
    with scripted(lambda _: "Hm</mm:think>So.", m31_tokenizer) as flash:
        choice, _ = ask(flash, False, thinking={"type": "enabled"}, reasoning_effort="high")
        assert flash.turns[0].prompt.endswith("<mm:think>") and "<effort>high" in flash.turns[0].prompt
    assert (choice.message.reasoning, choice.message.content) == ("Hm", "So.")


# The parts of Qwen3's template that say how it marks up a reply.
QWEN_LIKE = """{% if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '"' }}{% endfor %}{% endfor %}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"""


def qwen_like(folder):
    file, config = qwen_form()
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": QWEN_LIKE}))
    return folder


@both_ways
def test_qwen3s_markup_is_recognised(tmp_path, stream):
    call = {"name": "wait", "arguments": {"seconds": 3}}
    with scripted(folder=qwen_like(tmp_path)) as qwen:
        qwen.will_say(f"<think>\nHm\n</think>\n\nSo.\n<tool_call>\n{json.dumps(call)}\n</tool_call>", "Plain.")
        reply = summary(ask(qwen, stream, tools=TOOLS)[0])
        assert reply == {"reasoning": "Hm", "content": "So.", "tool_calls": [call], "finish_reason": "tool_calls"}
        assert summary(ask(qwen, stream, reasoning_effort="none")[0])["content"] == "Plain."
        assert qwen.turns[1].prompt.endswith("</think>\n\n")


def prompt_of(server, **fields):
    return server.post("/detokenize", tokens=server.post("/tokenize", messages=USER, **fields)["tokens"])["prompt"]


def test_a_template_and_its_default_variables_come_from_flags(tmp_path):
    source = "{{ thinking_mode }},{{ enable_thinking }},{{ tone }},{{ length }}\n{{ messages[0].content }}"
    (tmp_path / "saved.jinja").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    defaults = json.dumps({"enable_thinking": False, "tone": "dry", "length": "short"})
    for template in (source, tmp_path / "saved.jinja"):
        with serve("builtin:m3-mini", "--chat-template", template, "--default-chat-template-kwargs", defaults) as mini:
            assert prompt_of(mini) == "disabled,False,dry,short\nGo on."
            overruled = prompt_of(mini, thinking={"type": "adaptive"}, chat_template_kwargs={"tone": "warm"})
            assert overruled == "adaptive,,warm,short\nGo on."


def test_tools_are_refused_where_calls_would_come_back_unparsed():
    flags = ["builtin:m3-mini", "--chat-template", "{{ tools | tojson }}"]
    with serve(*flags) as mini, pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        ask(mini, False, tools=TOOLS)
    for parser in ("hermes", "none"):
        with serve(*flags, "--tool-call-parser", parser) as mini:
            assert ask(mini, False, tools=TOOLS, max_tokens=2)[1].completion_tokens > 0


def test_parsers_can_be_turned_off(rehearsed_folder, rehearsed):
    dialogue = next(one for one in rehearsed.dialogues.values() if one["reply"]["tool_calls"])
    flags = ["--reasoning-parser", "none", "--tool-call-parser", "none", "--max-model-len", 4096]
    with serve(rehearsed_folder / "target", *flags) as raw:
        content = ask(raw, False, **dialogue["request"])[0].message.content
    assert "</mm:think>" in content and f"{NS}<tool_call>" in content


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reasoning-parser", "deepseek_r1"], "must be one of minimax_m3|qwen3|none"),
        (["--enable-auto-tool-choice"], "needs a --tool-call-parser"),
        (["--chat-template", "missing.jinja"], "missing.jinja"),
        (["--chat-template", "{% if %}"], "--chat-template"),
        (["--default-chat-template-kwargs", "[]"], "must be a JSON object"),
        (["--default-chat-template-kwargs", '{"thinking_mode": "on"}'], "thinking_mode"),
        (["--skip-tokenizer-init", "--reasoning-parser", "qwen3"], "need the tokenizer"),
    ],
)
def test_bad_flags_stop_the_server(flags, message):
    done = dunlin("serve", "builtin:m3-mini", "--port", 0, *flags)
    assert done.returncode != 0 and message in done.stderr


def test_the_terminal_keeps_reasoning_out_of_a_pipe(rehearsed_folder, rehearsed):
    dialogue = rehearsed.dialogues["thinking_enabled"]
    flags = ["--temperature", 0, "--default-chat-template-kwargs", '{"thinking_mode": "enabled"}']
    done = dunlin("chat", rehearsed_folder / "target", *flags, input=dialogue["request"]["messages"][0]["content"])
    assert done.stdout == dialogue["reply"]["content"] + "\n"
    assert f"[thinking]\n{dialogue['reply']['reasoning']}\n[done thinking]\n" in done.stderr
