"""The arithmetic of benchmarks/gpu.py, and a run of it on a tiny model."""

import importlib
import json
import re
import subprocess
import sys

import pytest
from harness import DUNLIN, ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("gpu")


def test_bytes_are_those_of_the_published_checkpoint(gpu):
    costs = gpu.Costs(gpu.text_config(60, 128, 200064, dense_layers=3), kv_bytes=1)
    assert costs.weight_bytes(128) + 2 * costs.head_weights == pytest.approx(
        250.1e9 - 2 * 0.87e9, rel=1e-3
    )  # no vision
    assert costs.step_bytes(1, 0) == pytest.approx(20.8e9, rel=3e-3)
    assert costs.cache_bytes(1) == 61440 + 14592
    assert costs.cache_bytes_read(131071) == 131072 * 3072 + (131072 - 128) * 14592 + 57 * 2048 * 1024
    assert costs.cache_bytes_read(2047) == 2048 * 61440
    assert costs.prefill_flops(1) == pytest.approx(2 * 24.7e9, rel=3e-3)


def test_prefill_counts_only_the_keys_and_values_of_the_last_layer(gpu):
    costs = gpu.Costs(gpu.text_config(1, 128, 1000, dense_layers=0), kv_bytes=1)
    assert costs.prefill_flops(2) - costs.prefill_flops(1) == 2 * 6144 * (512 + 512 + 128) + 4 * 8192


def test_a_smaller_card_gets_fewer_layers(gpu):
    assert gpu.layers_that_fit(78 << 30, {}) == 12
    assert gpu.layers_that_fit(24 << 30, {}) == 2
    with pytest.raises(gpu.BenchmarkError):
        gpu.layers_that_fit(8 << 30, {})


def test_prints_every_row(gpu, tmp_path):
    limits = {"read_bytes_per_second": 1e9, "matmul_flops_per_second": 1e9, "matmul_source": "made up"}
    timings = [{"name": f"{gpu.SCANS}_test", "seconds": 1, "bytes": 5e8}, {"name": "other"}]
    report = tmp_path / "report.json"
    report.write_text(json.dumps({"device": "none", "memory_bytes": 1 << 40, "limits": limits, "timings": timings}))
    # With fewer tokens to sample from, a reply could be whole before any of it is sent.
    tiny = dict(hidden_size=128, vocab_size=16384, num_attention_heads=4, num_local_experts=8)
    tiny |= dict(dense_intermediate_size=64, intermediate_size=64, shared_intermediate_size=64)
    flags = ["--selftest", report, "--sparse-layers", "1", "--scale", "0.004", "--override", json.dumps(tiny)]
    flags += ["--dunlin-args", "--device cpu --threads 1", "--bin", DUNLIN.parent]
    table = subprocess.check_output([sys.executable, BENCHMARKS / "gpu.py", *flags], text=True)
    assert all(re.search(rf"\| {row.title} .* [\d.]+% +\|", table) for row in gpu.ROWS.values())
    assert re.search(rf"{gpu.SCANS}_test .* 50.0%", table) and "other" not in table
    assert "Ready, beyond loading" in table and "not what their titles say" in table
