"""`dunlin bench` against mock servers and against `dunlin serve`."""

import json
import threading
import time

import numpy as np
import pytest
from harness import SHARED, dunlin, needs_shared, serve
from mock_http import MockServer, refusing_url

VOCAB, FIRST_CHARACTER = 5000, 0x4E00


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def chunk(text="x", finish_reason=None):
    return event(choices=[{"text": text, "finish_reason": finish_reason}])


def usage(prompt_tokens, completion_tokens, **more):
    return event(choices=[], usage=dict(prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, **more))


DONE = "data: [DONE]\n\n"


def whole_reply(body):
    yield from [chunk()] * (body["max_tokens"] - 1)
    yield chunk(finish_reason="length") + usage(len(body["prompt"]), body["max_tokens"]) + DONE


class Vllm(MockServer):
    """One token is one character."""

    text_in, text_out, meta = "prompt", "prompt", {}

    def __init__(self, stream=whole_reply):
        super().__init__()
        self.stream = stream
        self.metrics = ""

    @property
    def completions(self):
        return [request for request in self.requests if request.path.endswith("/completions")]

    def answer(self, request):
        body = request.body
        match request.path:
            case "/v1/models":
                request.reply({"data": [{"id": "mock", **self.meta}]})
            case "/metrics" if self.metrics:
                request.reply(self.metrics.encode())
            case "/tokenize":
                text = f"<<{body['messages'][0]['content']}>>" if "messages" in body else body[self.text_in]
                request.reply({"tokens": [(ord(c) - FIRST_CHARACTER) % VOCAB for c in text]})
            case "/apply-template":
                request.reply({"prompt": f"<<{body['messages'][0]['content']}>>"})
            case "/detokenize" if max(body["tokens"]) < VOCAB:
                request.reply({self.text_out: "".join(chr(FIRST_CHARACTER + i) for i in body["tokens"])})
            case "/v1/completions" | "/v1/chat/completions":
                request.start()
                for part in self.stream(body):
                    request.wfile.write(part.encode())
            case _:
                request.reply({"error": "no such thing"}, 404)


class LlamaCpp(Vllm):
    text_in, text_out, meta = "content", "content", {"meta": {"n_vocab": VOCAB}}


@pytest.fixture
def bench(tmp_path):
    def run(server, flags="", *more, succeeds=True):
        path = tmp_path / "result.json"
        defaults = "--random-input-len 20 --random-output-len 4 --num-warmups 0 --save-detailed"
        done = dunlin(
            "bench", "--base-url", server.url, "--result-filename", path, *f"{defaults} {flags}".split(), *more
        )
        assert (done.returncode == 0) == succeeds, done.stderr
        result = json.loads(path.read_text())
        assert all(warning in done.stderr for warning in result["warnings"])
        result["warnings"] = [warning for warning in result["warnings"] if "client was busy" not in warning]
        return result

    return run


def test_needs_only_the_url():
    with Vllm() as server:
        done = dunlin("bench", "--base-url", server.url + "/v1/")
    assert done.returncode == 0, done.stderr
    assert "10 of 10 requests succeeded" in done.stdout and "Time to first token" in done.stdout
    assert {(request.body["model"], len(request.body["prompt"])) for request in server.completions} == {("mock", 1024)}


@pytest.mark.parametrize("dialect", [Vllm, LlamaCpp])
def test_sends_inferencex_requests(bench, dialect):
    flags = "--random-input-len 100 --random-output-len 10 --random-range-ratio 0.8 --max-concurrency 1 --seed 3"
    flags += " --backend vllm --dataset-name random --request-rate inf --ignore-eos --save-result --num-warmups 2"
    with dialect() as server:
        result = bench(server, flags + " --percentile-metrics ttft,tpot,itl,e2el --api-key secret")
    random = np.random.RandomState(3)
    inputs, outputs, offsets = (random.randint(*bounds, 10).tolist() for bounds in [(80, 101), (8, 11), (0, VOCAB)])
    expected = [
        {
            "model": "mock",
            "prompt": "".join(chr(FIRST_CHARACTER + (offsets[i] + i + j) % VOCAB) for j in range(inputs[i])),
            "max_tokens": outputs[i],
            "stream_options": {"include_usage": True},
            **dict(temperature=0.0, best_of=1, logprobs=None, stream=True, ignore_eos=True),
        }
        for i in [0, 0, *range(10)]
    ]
    assert [request.body for request in server.completions] == expected
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer secret"}
    assert (result["input_lens"], result["output_lens"], result["warnings"]) == (inputs, outputs, [])
    assert result["total_token_throughput"] == pytest.approx(sum(inputs + outputs) / result["duration"])
    assert result["p99_ttft_ms"] == pytest.approx(np.percentile(result["ttfts"], 99) * 1000)
    assert result["std_itl_ms"] == pytest.approx(np.concatenate(result["itls"]).std() * 1000)


@needs_shared
def test_result_has_inferencex_keys(bench):
    expected = json.loads((SHARED / "data/inferencex/fixtures/fixed-seq-aggregation.json").read_text())["raw"]
    with Vllm() as server:
        result = bench(server, "--max-concurrency 2")
    assert [(key, type(value)) for key, value in result.items() if key in expected] == [
        (key, type(value)) for key, value in expected.items()
    ]


@pytest.mark.parametrize("dialect", [Vllm, LlamaCpp])
def test_template_counts_towards_the_length(bench, dialect):
    with dialect() as server:
        result = bench(server, "--use-chat-template")
    assert result["input_lens"] == [20] * 10
    assert len({request.body["prompt"][:2] for request in server.completions}) == 1


@pytest.mark.parametrize("streams", [3, 1100])
def test_holds_exactly_the_concurrency(bench, streams):
    everyone = threading.Barrier(streams, timeout=60)

    def stream(body):
        yield chunk()
        everyone.wait()
        yield chunk(finish_reason="length") + usage(20, 4) + DONE

    with Vllm(stream) as server:
        result = bench(server, f"--max-concurrency {streams} --num-prompts {2 * streams}")
    starts = np.array(result["start_times"])
    ends = np.sort(starts + result["ttfts"] + np.sum(result["itls"], axis=1))
    assert result["completed"] == 2 * streams
    assert (starts[streams:] >= ends[:streams]).all()


def test_reports_time_queued_in_the_client(bench):
    def slow(body):
        time.sleep(0.05)
        yield from whole_reply(body)

    with Vllm(slow) as server:
        result = bench(server, "--request-rate 1000 --max-concurrency 1 --num-prompts 5")
    assert min(result["ttfts"]) >= 0.05
    assert result["p99_queue_ms"] > 150
    assert result["mean_ttft_ms"] == pytest.approx(np.mean(result["ttfts"]) * 1000)


def test_waits_for_each_arrival(bench):
    with Vllm() as server:
        result = bench(server, "--request-rate 20 --burstiness 1e6 --num-prompts 5")
    assert all(start >= 0.049 * i for i, start in enumerate(result["start_times"]))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([chunk()], "before [DONE]"),
        ([chunk(), event(error={"message": "out of\x1b memory"}), DONE], "memory"),
        ([chunk(), event(object="error", message="engine died"), DONE], "engine died"),
        ([chunk(), chunk(finish_reason="abort"), DONE], "abort"),
        ([chunk(), usage(20, 1), DONE], "after 1 of 4 tokens"),
        ([usage(20, 4), DONE], "no chunk"),
        ([chunk(), "data: {broken\n\n", DONE], "not a JSON object"),
        ([chunk(), "data: " + "[" * 200_000 + "]" * 200_000 + "\n\n", DONE], "not a JSON object"),
        ([chunk(), usage(20, "4"), DONE], "count"),
        (["<html>\x1b[2J"], "without data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_stream_is_a_failure(bench, parts, cause):
    with Vllm(lambda _: parts) as server:
        result = bench(server, "--num-prompts 1", succeeds=False)
    assert (result["completed"], result["output_lens"], result["output_throughput"]) == (0, [0], 0)
    assert cause in result["errors"][0] and result["errors"][0].isprintable()


def test_a_silent_server_times_out(bench):
    with Vllm(lambda _: [str(server.closing.wait())]) as server:
        result = bench(server, "--num-prompts 1 --request-timeout 0.2", succeeds=False)
    assert "timed out" in result["errors"][0]


@pytest.mark.parametrize("failures", [1, 2])
def test_exits_with_an_error_above_five_percent_of_failures(bench, failures):
    with Vllm(lambda body: whole_reply(body) if len(server.completions) > failures else []) as server:
        result = bench(server, "--num-prompts 20 --max-concurrency 1", succeeds=failures == 1)
    assert result["total_input_tokens"] == 20 * (20 - failures)


@pytest.mark.parametrize(
    ("end", "warning"),
    [
        (usage(21, 4), "counted 210 prompt tokens and the client 200"),
        (usage(20, 4, prompt_tokens_details={"cached_tokens": 16}), "160 of 200 prompt tokens hit"),
        (usage(20, 3), "shorter than asked"),
        (": ping\n\n" + usage(20, 4), "SSE comments"),
        ("", "no usage"),
    ],
)
def test_warns_of_doubtful_figures(bench, end, warning):
    with Vllm(lambda _: [chunk("abcd", "stop"), end, DONE]) as server:
        [only] = bench(server)["warnings"]
    assert warning in only


def test_finds_cache_hits_in_the_metrics(bench):
    def stream(body):
        server.metrics = 'vllm:prefix_cache_hits_total{model_name="a b"} 1.064e3\n'
        return whole_reply(body)

    with Vllm(stream) as server:
        server.metrics = 'vllm:prefix_cache_hits_total{model_name="a b"} 1000.0\n'
        assert "64 of 200 prompt tokens hit" in bench(server)["warnings"][0]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_counts_reasoning_and_many_tokens_in_a_chunk(bench, field):
    deltas = [{"role": "assistant"}, {field: "abc"}, {"content": "d"}]
    with Vllm(lambda _: [*(event(choices=[{"delta": delta}]) for delta in deltas), DONE]) as server:
        result = bench(server, "--backend openai-chat --num-prompts 1")
    assert server.completions[0].body["messages"][0]["role"] == "user"
    assert result["output_lens"] == [4]
    assert result["mean_tpot_ms"] == pytest.approx(result["mean_itl_ms"] / 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-prompts 0", "--num-prompts"),
        ("--random-range-ratio nan", "--random-range-ratio"),
        ("--seed -1", "--seed"),
        ("--dataset-name sharegpt", "--dataset-name"),
        ("--percentile-metrics ttft,speed", "speed"),
        ("--burstiness 2", "--request-rate"),
        ("--base-url 127.0.0.1", "http://"),
        ("--tokenizer /no/such/folder", "neither a folder"),
        ("--result-dir /dev/null/x", "--result-dir"),
        ("--use-chat-template --random-input-len 4", "--random-input-len"),
        ("--num-prompts 1000000 --random-input-len 1000000", "at most"),
        ("--endpoint /v2/completions", "every warm-up request"),
    ],
)
def test_refuses_bad_flags_before_measuring(flags, message):
    with Vllm() as server:
        done = dunlin("bench", "--base-url", server.url, *flags.split())
    assert done.returncode != 0 and message in done.stderr and not done.stdout


def test_names_a_server_that_is_not_there():
    with refusing_url() as url:
        done = dunlin("bench", "--base-url", url)
    assert done.returncode == 1 and url in done.stderr and "--base-url" in done.stderr


def test_local_tokenizer_counts_as_transformers_does(bench, small_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(small_model)
    with Vllm() as server:
        result = bench(
            server, "--random-input-len 300 --max-concurrency 1 --use-chat-template --tokenizer", small_model
        )
    prompts = [request.body["prompt"] for request in server.completions]
    assert all(prompt.endswith("<|im_start|>assistant\n") for prompt in prompts)
    assert result["input_lens"] == [len(tokenizer.encode(prompt, add_special_tokens=False)) for prompt in prompts]
    assert result["input_lens"] == pytest.approx([300] * 10, abs=2)


@pytest.mark.parametrize("flags", ["", "--use-chat-template"])
def test_measures_dunlin(bench, flags):
    with serve("builtin:m3-mini") as server:
        result = bench(server, f"--random-input-len 90 --random-output-len 12 --max-concurrency 2 {flags}")
    assert (result["completed"], result["total_output_tokens"], result["warnings"]) == (20, 240, [])
    assert result["model_id"] == "builtin:m3-mini"
