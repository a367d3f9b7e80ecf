"""Starting and stopping `dunlin serve`, its flags, and its real models."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import openai
import pytest
import transformers
from harness import SHARED, SMALL_MODEL, dunlin, needs_shared, serve

MINI = "builtin:m3-mini"
SMALL = ["--threads", 1, "--max-model-len", 1024]
TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
}


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA))
    return tmp_path


def refusal(*args, **options):
    result = dunlin("serve", *args, **options)
    assert result.returncode in (1, 2) and "Ready" not in result.stderr
    return result.stderr


def run_printed_curl_line(server, **env):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    line = re.search(r"Ready at \S+\n +(curl .*)\n", server.log)[1]
    return json.loads(subprocess.check_output(["bash", "-c", line], env=os.environ | env))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--port 70000", "--port must be a whole number from 0 to 65535"),
        ("--max-model-len 0", "--max-model-len must be"),
        ("--max-model-len 12x", "--max-model-len must be"),
        ("--max-model-len 4G", "--max-model-len must be"),
        ("--max-num-seqs -3", "--max-num-seqs must be"),
        ("--threads 1.5", "--threads must be"),
        ("--kv-cache-dtype fp4", "auto|bfloat16|bf16|fp8|fp8_e4m3, not 'fp4'"),
        ("--device cuda", "CUDA_VISIBLE_DEVICES"),
        ("--device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("--gpu-memory-utilization 1.5", "above 0 and at most 1"),
        ("--gpu-memory-utilization nan", "above 0 and at most 1"),
        ("--load-format gguf", "--load-format must be one of"),
        ("--attention-config fp8", "must be a JSON object"),
        ('--attention-config {"backend":"x"}', "unknown key 'backend'"),
        ('--attention-config {"indexer_kv_dtype":8}', "must be one of"),
        ("--no-such-flag", "--no-such-flag"),
        ("--port 0 --revision v2", "--revision applies to a Hugging Face id"),
    ],
)
def test_a_bad_flag_is_named(flags, said):
    assert said in refusal(MINI, *flags.split())


def test_an_empty_key_does_not_open_the_server():
    assert "must not be empty" in refusal(MINI, "--api-key", "")


def test_a_list_flag_does_not_swallow_the_model():
    assert "Put MODEL before it" in refusal("--api-key", "secret", MINI)


def test_a_port_in_use_fails_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in refusal("./missing", "--port", taken.getsockname()[1])


@pytest.mark.parametrize("model", ["./missing", "/no/such/folder", "models/typo", "builtin:other"])
def test_a_missing_model_is_not_sought_on_the_hub(model, tmp_path):
    (tmp_path / "models").mkdir()
    said = refusal(model, "--port", 0, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert "There is no" in said and MINI in said


def test_a_failed_download_names_the_model_that_needs_none(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert f"{MINI}, which needs no download" in refusal("--port", 0, env=os.environ | offline)


def test_a_folder_without_a_tokenizer_serves_token_ids(config_only):
    assert "--skip-tokenizer-init" in refusal(config_only, "--load-format", "dummy", "--port", 0)
    with serve(config_only, "--load-format", "dummy", "--skip-tokenizer-init", *SMALL) as server:
        choice = server.post("/v1/completions", prompt=[1, 2], max_tokens=3, logprobs=0)["choices"][0]
        assert choice["text"] == "" and len(choice["token_ids"]) == 3
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        for route, body in [
            ("/v1/completions", {"prompt": "text"}),
            ("/v1/completions", {"prompt": [1], "stop": "a"}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [1]}),
        ]:
            response = server.http.post(route, json=body)
            assert response.status_code == 400 and "--skip-tokenizer-init" in response.text
        assert run_printed_curl_line(server)["choices"][0]["token_ids"]


def test_vllms_spellings_work():
    flags = (
        "--max_model_len=1.5k --kv_cache_dtype fp8_e4m3 --attention_config.indexer_kv_dtype fp8 --threads 2 --threads 1"
    )
    with serve("--model", MINI, "--served_model_name=a_b", "--kv-cache-memory-bytes", "32M", *flags.split()) as server:
        [model] = server.http.get("/v1/models").json()["data"]
        assert (model["id"], model["max_model_len"]) == ("a_b", 1500)


def test_a_key_is_needed_and_never_logged():
    with serve(MINI, "--api-key", "hunter2", *SMALL) as server:
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="hunter3").models.list()
        assert openai.OpenAI(base_url=f"{server.url}/v1", api_key="hunter2").models.list().data[0].id == MINI
        assert "hunter" not in server.log
        assert run_printed_curl_line(server, API_KEY="hunter2")["object"] == "chat.completion"


def test_the_servers_seed_repeats_unseeded_requests():
    def replies():
        with serve(MINI, "--seed", 5, *SMALL) as server:
            return [server.post("/v1/completions", prompt="a", return_token_ids=True)["choices"] for _ in range(2)]

    first, second = replies()
    assert first != second and replies() == [first, second]


def test_a_chat_without_a_limit_fills_the_context():
    with serve(MINI, "--max-model-len", 150, "--threads", 1) as server:
        answer = server.post("/v1/chat/completions", messages=[{"role": "user", "content": "a"}], ignore_eos=True)
        assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (150, "length")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_busy_server_cleanly(stop):
    body = {"prompt": "a", "n": 4, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with serve(MINI, *SMALL) as server, server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        server.process.send_signal(stop)
        assert server.process.wait(60) == 0


@pytest.mark.usefixtures("small_model")
def test_the_openai_client_holds_a_conversation_with_the_default_model():
    with serve() as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        messages = []

        def say(text):
            messages.append({"role": "user", "content": text})
            chunks = list(
                client.chat.completions.create(
                    model=SMALL_MODEL, messages=messages, temperature=0, max_tokens=60, stream=True
                )
            )
            assert len(chunks) > 2
            messages.append(
                {"role": "assistant", "content": "".join(chunk.choices[0].delta.content for chunk in chunks)}
            )
            return messages[-1]["content"], chunks[-1].choices[0].finish_reason

        assert "Paris" in say("My name is Ingrid. What is the capital of France?")[0]
        reply, finish = say("What is my name?")
        assert "Ingrid" in reply and finish == "stop" and "<|" not in reply


@needs_shared
@pytest.mark.parametrize("template", ["chat_template.jinja", "chat_template.m3.1-flash.jinja"])
def test_m3s_templates_get_a_conversation_in_the_form_they_expect(config_only, template):
    data = SHARED / "data/chat"
    subprocess.run([sys.executable, data / "build_tokenizer.py", config_only], check=True)
    source = (data / template).read_text()
    (config_only / "chat_template.jinja").unlink()
    (config_only / "chat_template.jinja").write_text(source)
    (config_only / "config.json").write_text(json.dumps(TINY_LLAMA | {"vocab_size": 200064}))
    original = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(config_only / "tokenizer.json"), chat_template=source
    )
    is_flash = "flash" in template

    def message(role, content, **fields):
        return {"role": role, "content": content, **fields}

    def calls(encode):
        return [{"id": name, "function": {"name": name, "arguments": encode({"z": [1], "a": "b"})}} for name in "fg"]

    parts = [{"type": "text", "text": "Look"}, {"type": "text", "text": " here"}]
    tools = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": {"type": "object"}}}]
    sent = [
        message("root", "R"),
        message("system", "S"),
        message("developer", "D"),
        message("user", parts),
        message("assistant", None, reasoning="hm", tool_calls=calls(json.dumps)),
        message("tool", None, tool_call_id="g"),
        message("tool", "first", tool_call_id="f"),
        message("system", "Late"),
    ]
    meant = [
        message("root", "R"),
        message("system", "S\n\nD"),
        message("user", parts),
        message("assistant", None, reasoning_content="hm", tool_calls=calls(dict)),
        message("tool", "first"),
        message("tool", ""),
        message("system" if is_flash else "user", "Late"),
    ]
    with serve(config_only, "--load-format", "dummy", *SMALL) as server:
        for mode, prefix in {"enabled": "<mm:think>", "disabled": "</mm:think>", "adaptive": ""}.items():
            expected = original.apply_chat_template(
                meant,
                tools=tools,
                thinking_mode=mode,
                reasoning_effort="high",
                add_generation_prompt=True,
                tokenize=False,
            )
            tokens = server.post(
                "/tokenize", messages=sent, tools=tools, thinking={"type": mode}, reasoning_effort="high"
            )["tokens"]
            assert tokens == original.encode(expected + (prefix if is_flash else ""), add_special_tokens=False)

        marker = original.convert_tokens_to_ids("]<]minimax[>[")
        eager = {
            "messages": sent,
            "tools": tools,
            "logit_bias": {marker: 100},
            "max_tokens": 1,
            "return_token_ids": True,
        }
        for tool_choice, may_call in {"auto": True, "none": False}.items():
            [choice] = server.post("/v1/chat/completions", tool_choice=tool_choice, **eager)["choices"]
            assert (choice["token_ids"] == [marker]) == may_call
