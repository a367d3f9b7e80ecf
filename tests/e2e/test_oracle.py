"""Every layout of checkpoint gives the tokens that transformers does."""

import json
import re
import subprocess
import sys

import pytest
from harness import SHARED, needs_shared
from miniatures import LAYOUTS, SAVED_CONFIGS
from oracle import (
    ROUNDED,
    Reply,
    assert_same,
    complete,
    complete_together,
    mean_error_when_fed,
    miniature,
    random_prompt,
    serve_tokens,
)

# With three blocks kept, the third prompt drops its first block while decoding, and the fourth drops several.
PROMPT_LENGTHS = (5, 121, 379, 777)


def check_reference(folder, expected):
    with serve_tokens(folder) as server:
        alone = [complete(server, case.prompt) for case in expected]
        assert_same(alone, expected)
        assert complete_together(server, [case.prompt for case in expected]) == alone


def check_default_device(folder, expected, record_property):
    with serve_tokens(folder, device="auto") as server:
        error = mean_error_when_fed(server, expected)
    record_property("mean_error", error)
    assert error <= ROUNDED


def expected_of(oracle):
    return [oracle.greedy(random_prompt(length)) for length in PROMPT_LENGTHS]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", [*(name for name in LAYOUTS if name != "narrow"), *SAVED_CONFIGS])
class TestMiniature:
    def test_reference_is_exact_alone_and_in_a_batch(self, name, seed):
        oracle = miniature(name, seed)
        check_reference(oracle.folder, expected_of(oracle))

    def test_default_device_is_close(self, name, seed, record_property):
        oracle = miniature(name, seed)
        check_default_device(oracle.folder, expected_of(oracle), record_property)


@pytest.mark.parametrize("rows", [37, 128, 1024])
def test_the_size_of_prefill_chunks_changes_nothing(rows):
    oracle = miniature("nvidia")
    expected = expected_of(oracle)
    with serve_tokens(oracle.folder, "--max-num-batched-tokens", rows, "--max-num-seqs", 4) as server:
        assert_same(complete_together(server, [case.prompt for case in expected]), expected)


def test_preempted_requests_resume_with_the_same_tokens():
    oracle = miniature("nvidia")
    # Float32 keys and values of 3 layers, and index keys of 2. Two prompts fit in 7 pages, but not with their replies.
    page_bytes = 128 * 4 * (3 * 2 * 4 * 128 + 2 * 128)
    expected = [oracle.greedy(random_prompt(length), 48) for length in (370, 375, 380)]
    with serve_tokens(oracle.folder, "--kv-cache-memory-bytes", 7 * page_bytes) as server:
        assert_same(complete_together(server, [case.prompt for case in expected], 48), expected)
        preemptions = re.search(r"^vllm:num_preemptions_total\S* (\S+)", server.http.get("/metrics").text, re.M)
        assert float(preemptions[1]) > 0


def generated_checkpoints():
    for number, kind in enumerate(("bf16", "mxfp8", "nvfp4", "m3.1")):
        yield kind, "tiny", 10 + number
        for shape, seed in (("tiny", 20), ("tiny", 30), ("real-heads", 40)):
            yield pytest.param(kind, shape, seed + number, marks=pytest.mark.full)


@needs_shared
@pytest.mark.parametrize(("kind", "shape", "seed"), list(generated_checkpoints()))
def test_checkpoints_of_an_independent_generator(tmp_path, kind, shape, seed, record_property):
    options = ["--format", kind, "--shape", shape, "--seed", str(seed)]
    subprocess.run([sys.executable, SHARED / "tools/make_checkpoint.py", tmp_path, *options], check=True)
    expected = []
    for case in json.loads((tmp_path / "expected.json").read_text())["cases"]:
        tops = [dict(zip(step["top_ids"], step["top_logprobs"], strict=True)) for step in case["steps"]]
        expected.append(Reply(case["prompt"], case["greedy"], tops))
    check_reference(tmp_path, expected)
    check_default_device(tmp_path, expected, record_property)
