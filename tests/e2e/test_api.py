"""The routes, through the official client, on the miniature model. `reference` makes batched and lone runs equal."""

import collections
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import dunlin, serve
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

CONTEXT = 2048
EOS = 257
HELLO = [{"role": "user", "content": "Hello"}]
COMPLETE = "/v1/completions"
CHAT = "/v1/chat/completions"
# Random weights give any byte. These keep a reply to lower-case letters, one token each.
LETTERS = {str(byte): 100 for byte in b"abcdefghijklmnopqrstuvwxyz"}


@pytest.fixture(scope="module")
def server():
    flags = ["--device", "reference", "--threads", 1, "--max-model-len", "2K", "--served-model-name", "mini", "alias"]
    with serve("builtin:m3-mini", *flags) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def choices(server, **fields):
    body = {"prompt": "Dunlins wade", "max_tokens": 12, "ignore_eos": True, "return_token_ids": True} | fields
    return server.post(COMPLETE, **body)["choices"]


def ids(server, **fields):
    return choices(server, **fields)[0]["token_ids"]


def metric(server, name):
    return sum(map(float, re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", server.http.get("/metrics").text, re.MULTILINE)))


def test_service_routes(server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("mini", CONTEXT),
        ("alias", CONTEXT),
    ]
    assert f"dunlin {server.http.get('/version').json()['version']}\n" == dunlin("--version").stdout
    assert server.http.get("/health").status_code == server.http.post("/ping").status_code == 200
    assert server.http.get("/v1/nothing").status_code == 404
    assert server.http.get(COMPLETE).status_code == 405
    with pytest.raises(openai.NotFoundError, match="`mini`, `alias`"):
        client.completions.create(model="other", prompt="a")


def test_tokenize_gives_the_tokens_that_a_request_uses(server):
    tokens = list("héllo".encode())
    assert server.post("/tokenize", prompt="héllo") == {"count": 6, "max_model_len": CONTEXT, "tokens": tokens}
    assert server.post("/detokenize", tokens=tokens) == {"prompt": "héllo"}
    answer = server.post(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)
    assert answer["prompt_token_ids"] == server.post("/tokenize", messages=HELLO)["tokens"]


def test_a_final_message_can_be_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert bytes(server.post("/tokenize", messages=messages, continue_final_message=True)["tokens"][-5:]) == b"Well,"


def test_a_completion_has_the_clients_shape(server):
    answer = Completion.model_validate(server.post(COMPLETE, model="alias", prompt="abc", ignore_eos=True, unknown=1))
    assert (answer.model, answer.choices[0].finish_reason) == ("mini", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (3, 16, 19)


def test_a_streamed_chat_equals_the_whole_one(client):
    request = {"model": "mini", "messages": HELLO, "n": 2, "seed": 3, "max_tokens": 99, "max_completion_tokens": 20}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict())
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})

    assert last.choices == [] and last.usage == whole.usage and whole.usage.completion_tokens == 40
    assert len({(chunk.id, chunk.created) for chunk in [*chunks, last]}) == 1 and last.id != whole.id
    for choice in whole.choices:
        pieces = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
        pieces = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * 19
        assert [piece.finish_reason for piece in pieces] == [None] * 19 + ["length"]
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_chat_logprobs_carry_the_bytes_of_the_text(client):
    answer = client.chat.completions.create(
        model="mini",
        messages=HELLO,
        max_tokens=30,
        logprobs=True,
        seed=1,
        logit_bias={str(token): -100 for token in range(256, 320)},
    )
    spelled = bytes(byte for entry in answer.choices[0].logprobs.content for byte in entry.bytes)
    assert len(spelled) == 30 and spelled.decode(errors="replace") == answer.choices[0].message.content


def test_continuous_usage_counts_each_token(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = client.completions.create(
        model="mini", prompt="a", max_tokens=3, logit_bias=LETTERS, stream=True, stream_options=options
    )
    assert [chunk.usage.completion_tokens for chunk in stream] == [1, 2, 3, 3]


def test_a_seed_fixes_the_reply_whatever_else_runs(server):
    alone = [ids(server, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda seed: ids(server, seed=seed), range(6))) == alone
    assert len({*map(tuple, alone), tuple(ids(server)), tuple(ids(server))}) == 8
    several = [choice["token_ids"] for choice in choices(server, seed=0, n=3)]
    assert several[0] == alone[0] and len({*map(tuple, several + alone)}) == 8


def test_a_batch_of_prompts_equals_them_alone(server):
    alone = [choice["token_ids"] for prompt in ("ab", "cde") for choice in choices(server, prompt=prompt, n=2, seed=1)]
    for batch in (["ab", "cde"], [list(b"ab"), list(b"cde")]):
        answers = choices(server, prompt=batch, n=2, seed=1)
        assert [(choice["index"], choice["token_ids"]) for choice in answers] == list(enumerate(alone))


@pytest.mark.parametrize("filter_", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-30}])
def test_the_narrowest_filters_are_greedy(server, filter_):
    assert ids(server, **filter_) == ids(server, temperature=0) != ids(server, seed=1)


def test_samples_follow_the_reported_distribution(server):
    top = choices(server, prompt="a", max_tokens=1, logprobs=3, temperature=0, return_tokens_as_token_ids=True)
    weights = {int(key[9:]): math.exp(value / 0.25) for key, value in top[0]["logprobs"]["top_logprobs"][0].items()}
    request = {"prompt": "a", "max_tokens": 1, "n": 128, "top_k": 3, "temperature": 0.25}
    drawn = collections.Counter(
        choice["token_ids"][0] for seed in range(4) for choice in choices(server, seed=seed, **request)
    )
    assert drawn.keys() <= weights.keys()
    for token, weight in weights.items():
        share = weight / sum(weights.values())
        assert abs(drawn[token] - 512 * share) <= 4 * math.sqrt(512 * share * (1 - share)) + 1


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_changes_what_repeats(server, penalty):
    encourage, discourage = (0.1, 10) if penalty == "repetition_penalty" else (-2, 2)
    request = {"temperature": 0, "max_tokens": 24}
    assert len({*ids(server, **request, **{penalty: encourage})}) < len(
        {*ids(server, **request, **{penalty: discourage})}
    )


def test_eos_ends_a_reply_unless_ignored_or_too_early(server):
    eager = {"logit_bias": {str(EOS): 100}, "max_tokens": 6}
    assert ids(server, **eager) == [EOS] * 6
    assert choices(server, **eager, skip_special_tokens=False)[0]["text"] == "<|end|>" * 6
    assert ids(server, **eager, ignore_eos=False) == [EOS]
    late = choices(server, **eager, ignore_eos=False, min_tokens=3)[0]
    assert (late["token_ids"].index(EOS), late["finish_reason"]) == (3, "stop")


def test_stop_strings_cut_the_text(server):
    request = {"logit_bias": LETTERS, "seed": 1, "max_tokens": 30}
    text = choices(server, **request)[0]["text"]
    stop = text[10:13]
    cut = choices(server, **request, stop=["never", stop])[0]
    assert (cut["text"], cut["finish_reason"], cut["stop_reason"]) == (text.split(stop)[0], "stop", stop)
    assert choices(server, **request, stop=stop, include_stop_str_in_output=True)[0]["text"] == cut["text"] + stop


def test_scoring_a_reply_gives_the_logprobs_it_was_generated_with(server):
    made = choices(server, prompt="ab", seed=1, logit_bias=LETTERS, logprobs=2)[0]
    text = "ab" + made["text"]
    scored = choices(server, prompt=text, max_tokens=0, echo=True, logprobs=2, prompt_logprobs=1)[0]

    logprobs = scored["logprobs"]
    assert scored["text"] == text and logprobs["tokens"] == list(text) and scored["token_ids"] == []
    assert logprobs["text_offset"] == list(range(len(text)))
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is scored["prompt_logprobs"][0] is None
    assert logprobs["token_logprobs"][2:] == pytest.approx(made["logprobs"]["token_logprobs"], abs=1e-4)
    for letter, value, listed in list(zip(text, logprobs["token_logprobs"], scored["prompt_logprobs"], strict=True))[
        1:
    ]:
        own = listed[str(ord(letter))]
        assert (own["logprob"], own["decoded_token"]) == (value, letter)
        assert {entry["rank"] for entry in listed.values()} == {1, own["rank"]}


def test_an_echo_streams_like_the_whole_answer(client):
    request = {"model": "mini", "prompt": [97, 98], "echo": True, "logprobs": 0, "seed": 1, "logit_bias": LETTERS}
    whole = client.completions.create(**request).choices[0]
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(piece.text for piece in pieces) == whole.text and whole.text.startswith("ab")
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == list(range(18))
    assert [value for piece in pieces for value in piece.logprobs.token_logprobs] == whole.logprobs.token_logprobs


def test_truncation_keeps_the_end_of_the_prompt(server):
    assert choices(server, prompt="a" * 9000 + "xyz", truncate_prompt_tokens=3)[0]["prompt_token_ids"] == list(b"xyz")


def test_metrics_count_what_was_served(server):
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_success_total",
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
    ]
    before = [metric(server, name) for name in names]
    ids(server, prompt="abcde", max_tokens=7)
    assert [metric(server, name) - old for name, old in zip(names, before, strict=True)] == [5, 7, 1, 1, 6]


def test_a_disconnect_frees_the_engine(server, client):
    before = metric(server, "generation_tokens_total")
    with client.completions.create(
        model="mini", prompt="a", max_tokens=2000, logit_bias=LETTERS, stream=True
    ) as stream:
        next(stream)
        assert metric(server, "num_requests_running") == 1 and metric(server, "kv_cache_usage_perc") > 0
    deadline = time.monotonic() + 60
    while metric(server, "num_requests_running") or metric(server, "kv_cache_usage_perc"):
        assert time.monotonic() < deadline
    assert metric(server, "generation_tokens_total") - before < 2000


def user_says(content):
    return {"messages": [{"role": "user", "content": content}]}


# Each is added to a good request, beside what the message must say.
BAD_EVERYWHERE = [
    ({"temperature": -1}, "`temperature` must be a number from 0"),
    ({"temperature": "hot"}, 'not "hot"'),
    ({"temperature": 1e300}, "`temperature`"),
    ({"top_p": 0}, "`top_p`"),
    ({"top_k": -2}, "`top_k`"),
    ({"min_p": 2}, "`min_p`"),
    ({"presence_penalty": 3}, "`presence_penalty`"),
    ({"repetition_penalty": 0}, "`repetition_penalty`"),
    ({"n": 0}, "`n`"),
    ({"n": 10**6}, "`n`"),
    ({"seed": 2**64 - 1}, "`seed`"),
    ({"max_tokens": 0}, "`max_tokens`"),
    ({"max_tokens": 1.5}, "`max_tokens`"),
    ({"max_tokens": CONTEXT}, f"maximum context length is {CONTEXT} tokens"),
    ({"max_tokens": 2**31 - 1}, "maximum context length"),
    ({"max_tokens": 2, "min_tokens": 3}, "`min_tokens`"),
    ({"min_tokens": 1, "stop_token_ids": list(range(320))}, "every token is a stop token"),
    ({"stop": [""]}, "`stop[0]`"),
    ({"stop": [None]}, "`stop[0]`"),
    ({"stop": ["a"] * 65}, "limit of 64"),
    ({"stop_token_ids": [320]}, "`stop_token_ids[0]`"),
    ({"logit_bias": {"320": 1}}, "`logit_bias`"),
    ({"logit_bias": {"": 1}}, "`logit_bias`"),
    ({"logit_bias": {"1": "x"}}, "`logit_bias.1`"),
    ({"prompt_logprobs": 21}, "`prompt_logprobs`"),
    ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
    ({"stream": "yes"}, "`stream`"),
    ({"stream_options": 1}, "`stream_options`"),
    ({"truncate_prompt_tokens": 0}, "`truncate_prompt_tokens`"),
    ({"best_of": 2}, "not supported yet"),
    ({"bad_words": ["a"]}, "not supported yet"),
    ({"response_format": {"type": "xml"}}, "`response_format.type`"),
]
BAD_COMPLETIONS = [
    ({"prompt": None}, "`prompt` is required"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": {}}, "`prompt`"),
    ({"prompt": [1, -1]}, "`prompt[1]`"),
    ({"prompt": [[1], [320]]}, "`prompt[1][0]`"),
    ({"prompt": "a" * CONTEXT}, "maximum context length"),
    ({"prompt": ["a"] * 600, "n": 2}, "limit of 1024"),
    ({"logprobs": 21}, "`logprobs`"),
    ({"suffix": "a"}, "not supported yet"),
]
BAD_CHATS = [
    ({"messages": []}, "`messages` is empty"),
    ({"messages": "hello"}, "`messages` must be a list"),
    ({"messages": [{"role": "king", "content": "a"}]}, "`messages[0].role`"),
    (user_says(5), "`messages[0].content`"),
    (user_says([{"type": "image_url", "image_url": {"url": "data:,"}}]), "only text is supported"),
    (user_says("a" * CONTEXT), "maximum context length"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
        "not valid JSON",
    ),
    ({"tool_choice": "any"}, "`tool_choice`"),
    ({"tool_choice": {"type": "function"}}, "`tool_choice.function`"),
    ({"top_logprobs": 2}, "needs `logprobs`"),
    ({"thinking": {"type": "deep"}}, "`thinking.type`"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
]
BAD_BODIES = [
    (b"", "not valid JSON"),
    (b"[]", "must be a JSON object"),
    (b'{"prompt": "\xff"}', "not valid JSON"),
    (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
    (b'{"prompt": "a", "top_p": 1e999}', "not valid JSON"),
    (b"[" * 100_000, "128 levels"),
]


def test_bad_requests_are_refused_and_disturb_no_other(server):
    good = {"prompt": "a", "messages": HELLO}
    cases = [(COMPLETE, json.dumps(good | fields), said) for fields, said in BAD_EVERYWHERE + BAD_COMPLETIONS]
    cases += [(CHAT, json.dumps(good | fields), said) for fields, said in BAD_EVERYWHERE + BAD_CHATS]
    cases += [
        (route, body, said) for body, said in BAD_BODIES for route in (COMPLETE, CHAT, "/tokenize", "/detokenize")
    ]
    expected = ids(server, seed=1, max_tokens=100)
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(ids, server, seed=1, max_tokens=100)
        for route, body, said in cases:
            response = server.http.post(route, content=body)
            assert response.status_code == 400, (route, body[:200])
            error = response.json()["error"]
            assert error.keys() == {"message", "type", "param", "code"} and said in error["message"], body[:200]
        assert bystander.result() == expected


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"best_of": 1, "logprobs": None, "suffix": "", "bad_words": [], "use_beam_search": False, "user": "me"}
    assert ids(server, seed=1, response_format={"type": "text"}, **idle) == ids(server, seed=1)
