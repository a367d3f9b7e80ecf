"""Whole models on the CUDA back end: on emulated chips, and on this machine's GPU if it has one."""

import contextlib
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import EMULATED_MODULE, serve
from oracle import (
    ROUNDED,
    STEPS,
    WITHOUT_FP8,
    complete,
    complete_in_one_request,
    mean_error_when_fed,
    miniature,
    random_prompt,
)

# With three blocks kept, the first prompt drops several, and the second drops one while decoding.
PROMPT_LENGTHS = (777, 379, 121, 5)
FP8_CACHES = ("--kv-cache-dtype", "fp8", "--attention-config", json.dumps({"indexer_kv_dtype": "fp8"}))


@dataclass(frozen=True)
class Gpu:
    emulated_chip: int | None = None
    portable: bool = False

    @contextlib.contextmanager
    def serve(self, folder, *args):
        env = {"DUNLIN_CUDA_MODULE": ""}
        if self.emulated_chip:
            env = {"DUNLIN_CUDA_MODULE": str(EMULATED_MODULE), "DUNLIN_EMULATED_CHIP": str(self.emulated_chip)}
        options = ["--skip-tokenizer-init", "--device", "cuda", "--kv-cache-memory-bytes", 1 << 28, "--max-num-seqs", 8]
        with serve(folder, *options, *(["--portable-kernels"] if self.portable else []), *args, env=env) as server:
            assert "failed the start-up check" not in server.log
            yield server


needs_gpu = pytest.mark.skipif(not any(Path("/dev").glob("nvidia[0-9]*")), reason="needs a GPU")
EMULATED = {f"sm{chip}": Gpu(chip) for chip in (80, 89, 90, 100, 103, 120)} | {"sm90-portable": Gpu(90, portable=True)}
REAL = {"gpu": Gpu(), "gpu-portable": Gpu(portable=True)}


def gpus(*always, full=()):
    """Emulated chips for every run and for --full, and the real GPU."""
    return [
        *(pytest.param(EMULATED[name], id=name) for name in always),
        *(pytest.param(EMULATED[name], id=name, marks=pytest.mark.full) for name in full if name not in always),
        *(pytest.param(gpu, id=name, marks=needs_gpu) for name, gpu in REAL.items()),
    ]


def assert_close(oracle, replies, record_property, fp8=False):
    errors = [oracle.mean_error([reply]) for reply in replies]
    record_property("mean_errors", errors)
    assert max(errors) <= ROUNDED and statistics.mean(errors) <= (ROUNDED if fp8 else WITHOUT_FP8), errors


def complete_in_fixed_steps(server, lengths, steps):
    """The first prompt fills many steps, so that the others wait for it however soon they arrive."""
    return complete_in_one_request(server, [random_prompt(length) for length in lengths], steps)


@pytest.mark.parametrize("gpu", gpus("sm90", full=EMULATED))
def test_m3_is_close_to_transformers(gpu, record_property):
    oracle = miniature("nvidia")
    with gpu.serve(oracle.folder, "--max-num-batched-tokens", 256) as server:
        assert_close(oracle, complete_in_fixed_steps(server, PROMPT_LENGTHS, STEPS), record_property)


def test_quantised_activations_stay_close_and_can_be_turned_off(record_property):
    """An emulated B200 is so small that one step of this prompt pays for the block-scaled products."""
    oracle = miniature("nvidia")
    replies = []
    for gpu, kernels in ((Gpu(100), "block-scaled"), (Gpu(100, portable=True), "portable")):
        with gpu.serve(oracle.folder) as server:
            assert f"the {kernels} kernels passed" in server.log
            replies.append(complete(server, random_prompt(379)))
        assert_close(oracle, replies[-1:], record_property, fp8=not gpu.portable)
    assert replies[0] != replies[1]


@pytest.mark.parametrize("gpu", gpus("sm120", full=EMULATED))
def test_fp8_caches_are_close_and_use_the_scales_of_the_checkpoint(gpu, record_property):
    oracle = miniature("brandonmusic-kv-scales")
    with gpu.serve(oracle.folder, *FP8_CACHES) as server:
        replies = [complete(server, random_prompt(length)) for length in PROMPT_LENGTHS[1:]]
    assert_close(oracle, replies, record_property, fp8=True)


@pytest.mark.parametrize("gpu", gpus("sm90"))
@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        "qwen3",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("bf16", "m3.1", "mixed", "llama-linear")),
    ],
)
def test_other_layouts_and_families_are_close(gpu, name, record_property):
    oracle = miniature(name)
    with gpu.serve(oracle.folder) as server:
        assert_close(oracle, [complete(server, random_prompt(length)) for length in (5, 379)], record_property)
        assert mean_error_when_fed(server, [oracle.greedy(random_prompt(121))]) <= ROUNDED


@pytest.mark.parametrize("gpu", gpus("sm90", full=("sm80", "sm120")))
@pytest.mark.parametrize(
    "caches", [pytest.param((), id="bf16", marks=pytest.mark.full), pytest.param(FP8_CACHES, id="fp8")]
)
def test_graph_replay_equals_eager_execution(gpu, caches, record_property):
    oracle = miniature("nvidia")

    def replies_with(logged, *options):
        with gpu.serve(oracle.folder, *caches, "--max-num-batched-tokens", 48, *options) as server:
            assert f"CUDA graphs: {logged}" in server.log
            # The batch of five shrinks as replies end, so it is padded twice. Two of them cross the end of a page.
            return complete_in_fixed_steps(server, (379, 125, 30, 2, 9), 12)

    eager = replies_with("off", "--enforce-eager")
    assert replies_with("decode steps of up to 8") == eager
    assert_close(oracle, eager, record_property, fp8=bool(caches))


@pytest.mark.parametrize("gpu", gpus(full=("sm90", "sm120")))
@pytest.mark.parametrize("caches", [(), FP8_CACHES], ids=["bf16", "fp8"])
def test_long_rows_on_both_sides_of_the_block_budget(gpu, caches, record_property):
    oracle = miniature("narrow")
    with gpu.serve(oracle.folder, *caches, "--max-num-batched-tokens", 1024) as server:
        replies = complete_in_fixed_steps(server, (4096, 2047, 2049), STEPS)
    assert_close(oracle, replies, record_property, fp8=bool(caches))
