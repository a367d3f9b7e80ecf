"""The arithmetic of benchmarks/slice.py, and a short run of it."""

import importlib
import json
import subprocess
import sys

import pytest
from harness import DUNLIN, ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("slice")


def result(streams, tokens):
    return {
        "start_times": [1] * len(streams),
        "ttfts": [times[0] - 1 for times in streams],
        "itls": [[later - earlier for earlier, later in zip(times, times[1:], strict=False)] for times in streams],
        "output_lens": [tokens] * len(streams),
    }


def test_decode_rate_leaves_out_the_other_streams_prefill(benchmark):
    # The first stream stalls while the second's prompt is read. Then a step takes half a second.
    streams = [[2, 30, 30.5, 31, 31.5, 32], [30, 30.5, 31, 31.5, 32, 32.125]]
    assert benchmark.decode_rate(result(streams, 6)) == pytest.approx(4)
    closed = [[*times, times[-1]] for times in streams]
    assert benchmark.decode_rate(result(closed, 6)) == pytest.approx(4)


def test_decode_rate_counts_tokens_and_not_chunks(benchmark):
    assert benchmark.decode_rate(result([[5, 6, 7]], 21)) == pytest.approx(10)


def test_streams_that_take_turns_have_no_rate(benchmark):
    with pytest.raises(benchmark.BenchmarkError):
        benchmark.decode_rate(result([[2, 3], [4, 5]], 2))


def test_dense_attention_is_refused(benchmark):
    benchmark.check_real_msa("creating indexer KV cache")
    for log in ("", "creating indexer KV cache\nMSA requires it -> running DENSE attention"):
        with pytest.raises(benchmark.BenchmarkError):
            benchmark.check_real_msa(log)


@pytest.mark.full
def test_times_a_slice_of_its_own(benchmark, tmp_path):
    folder = tmp_path / "slice"
    subprocess.run([sys.executable, BENCHMARKS / "make_slice.py", folder], check=True)
    try:
        shapes = benchmark.Shapes(folder)
        assert shapes.step_bytes(1, 0) == pytest.approx(1.65e9, rel=0.005)
        assert shapes.step_bytes(1, 8192) - shapes.step_bytes(1, 0) == 8192 * 2048 + 3 * (2048 * 2048 + 8064 * 256)
        flags = ["--scale", "0.02", "--repeats", "1", "--bin", DUNLIN.parent, "--keep", tmp_path]
        table = subprocess.check_output([sys.executable, BENCHMARKS / "slice.py", folder, *flags], text=True)
    finally:
        (folder / "model.safetensors").unlink()
    assert all(row.title in table for row in benchmark.ROWS.values())
    assert json.loads((tmp_path / "Dunlin-16x1+8-1.json").read_text())["total_output_tokens"] == 16 * 8
