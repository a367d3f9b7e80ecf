"""Finding a GPU, the start-up check and `dunlin selftest`, with the emulated module and a fake driver."""

import json
import os
import re
import shutil

import pytest
from harness import DUNLIN, EMULATED_MODULE, REAL_MODULE, dunlin, needs_real_module, serve

MINI = ["builtin:m3-mini", "--threads", 2, "--max-num-batched-tokens", 200, "--max-num-seqs", 4]
SHORT = [*MINI, "--max-model-len", 256]
EMULATED = {"DUNLIN_CUDA_MODULE": str(EMULATED_MODULE), "CUDA_VISIBLE_DEVICES": "0"}
FAULTY = EMULATED | {"DUNLIN_EMULATED_CHIP": "90", "DUNLIN_EMULATED_MISTAKE": "fragment"}
ONE_CHECK = ["selftest", "--checks-only", "--only", "add_norm_narrow"]


def run(*args, env):
    return dunlin(*args, env=os.environ | env)


def fake_driver(status=0, version=13000, visible="0"):
    return {
        "LD_LIBRARY_PATH": str(DUNLIN.parent / "fake-driver"),
        "FAKE_DRIVER_STATUS": str(status),
        "FAKE_DRIVER_VERSION": str(version),
        "CUDA_VISIBLE_DEVICES": visible,
    }


def complete(server, prompt=(1, 2, 3), tokens=2):
    return server.post("/v1/completions", prompt=prompt, max_tokens=tokens, ignore_eos=True)["usage"]


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (EMULATED | {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES hides every GPU"),
        (EMULATED | {"CUDA_VISIBLE_DEVICES": "-1"}, "CUDA_VISIBLE_DEVICES hides every GPU"),
        (fake_driver(status=100, visible="NoDevFiles"), "the NVIDIA driver sees no GPU"),
    ],
)
def test_without_a_gpu_auto_takes_the_cpu_and_cuda_fails(env, reason):
    assert re.search(f"Device: cpu .*auto: {reason}", run(*ONE_CHECK, env=env).stdout)
    refused = run(*ONE_CHECK, "--device", "cuda", env=env)
    assert refused.returncode == 1 and reason in refused.stderr


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (fake_driver(version=12040), "only CUDA 12.4. Install NVIDIA driver 580"),
        (fake_driver(status=803), "does not start: a made-up fault (error 803)"),
        (fake_driver(status=100, visible="7"), "CUDA_VISIBLE_DEVICES=7 names no GPU"),
        (EMULATED | {"DUNLIN_EMULATED_CHIP": "no-driver"}, "not installed (libcuda.so.1 does not load). Install"),
        (EMULATED | {"DUNLIN_EMULATED_CHIP": "old-driver"}, "Install NVIDIA driver 580"),
        (EMULATED | {"DUNLIN_EMULATED_CHIP": "75"}, "is sm_75, and the CUDA module is compiled only for sm_80"),
        (EMULATED | {"DUNLIN_CUDA_MODULE": "/no/such.so"}, "does not load: /no/such.so"),
        (EMULATED | {"DUNLIN_CUDA_MODULE": f"{DUNLIN.parent}/fake-driver/libcuda.so.1"}, "is not the CUDA module"),
    ],
)
def test_an_unusable_gpu_stops_auto_but_not_cpu(env, cause):
    for device in ("auto", "cuda"):
        refused = run("serve", *SHORT, "--port", 0, "--device", device, env=env)
        assert refused.returncode == 1 and cause in refused.stderr and "--device cpu" in refused.stderr
    assert run(*ONE_CHECK, "--device", "cpu", env=env).returncode == 0


def test_a_gpu_without_the_module_stops_auto(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.DUNLIN", shutil.copy(DUNLIN, tmp_path))
    refused = run(*ONE_CHECK, env=fake_driver())
    assert refused.returncode == 1 and f"no CUDA module ({tmp_path}/libdunlin-cuda.so" in refused.stderr


@needs_real_module
def test_the_real_module_loads_without_a_usable_driver():
    refused = run(*ONE_CHECK, env=fake_driver(version=12040) | {"DUNLIN_CUDA_MODULE": REAL_MODULE})
    assert refused.returncode == 1 and "Install NVIDIA driver 580" in refused.stderr


def test_auto_takes_the_gpu_and_its_defaults():
    with serve("builtin:m3-mini", "--max-model-len", 256, "--max-num-seqs", 2, env=EMULATED) as server:
        assert re.search(r"Device: cuda.*auto: the only visible GPU", server.log)
        assert re.search(r"Start-up check: the \S+ kernels passed", server.log)
        assert "GPU KV cache size: 512 tokens\n" in server.log
        assert "CUDA graphs: decode steps of up to 2 sequences" in server.log
        assert "no effect" not in server.log
        assert complete(server)["completion_tokens"] == 2


def test_gpu_flags_are_not_silently_ignored():
    flags = [
        "--enforce-eager",
        "--max-cudagraph-capture-size",
        8,
        "--gpu-memory-utilization",
        0.5,
        "--portable-kernels",
    ]
    with serve(*SHORT, *flags) as server:
        assert all(f"{flag} has no effect without a GPU" in server.log for flag in flags if isinstance(flag, str))
    with serve(*SHORT, *flags, "--kv-cache-memory-bytes", "4M", env=EMULATED) as server:
        assert "--max-cudagraph-capture-size has no effect beside --enforce-eager" in server.log
        assert "--gpu-memory-utilization has no effect beside --kv-cache-memory-bytes" in server.log
        assert "CUDA graphs: off" in server.log and "the portable kernels passed" in server.log


def test_all_of_a_small_gpu_survives_graphs_and_the_largest_step():
    small = EMULATED | {"DUNLIN_EMULATED_MEMORY": str(1200 << 20)}
    with serve(*MINI, "--gpu-memory-utilization", 1, env=small) as server:
        assert "the largest context that fits" in server.log
        assert complete(server, [[7] * 50] * 4)["total_tokens"] == 208
    refused = run("serve", *MINI, "--port", 0, "--gpu-memory-utilization", 0.5, env=small)
    assert refused.returncode == 1 and "raise --gpu-memory-utilization" in refused.stderr


def test_a_mismatch_stops_the_server():
    refused = run("serve", *SHORT, "--port", 0, env=FAULTY)
    assert refused.returncode == 1 and "Ready" not in refused.stderr
    assert re.search(r"failed the start-up check.*linear: \S+ times the allowed error", refused.stderr, re.DOTALL)


def test_a_fast_path_that_fails_gives_way_to_the_portable_kernels():
    with serve(*SHORT, env=FAULTY | {"DUNLIN_EMULATED_MISTAKE": "wgmma-wait"}) as server:
        assert re.search("wgmma kernels failed the start-up check.*the portable kernels passed", server.log, re.DOTALL)
        assert complete(server)["completion_tokens"] == 2


def test_selftest_reports_each_check():
    only = ["selftest", "--checks-only", "--only", "add_norm_narrow,linear_mi*formats"]
    good = run(*only, "--json", env=EMULATED)
    report = json.loads(good.stdout)
    assert good.returncode == 0 and report["passed"] and report["device"].startswith("cuda")
    names = [name + ending for name in ("add_norm_narrow", "linear_mixed_formats") for ending in ("", "_crowded")]
    assert [check["name"] for check in report["checks"]] == names

    bad = run(*only, env=FAULTY)
    assert bad.returncode == 1 and re.search(
        r"linear_mixed_formats_crowded .* FAILED\n2 of 4 checks passed", bad.stdout
    )

    nothing = dunlin("selftest", "--only", "no_such_check")
    assert nothing.returncode == 1 and "matches nothing" in nothing.stderr


def test_selftest_counts_the_work_that_it_times():
    only = "time_linear_o_nvfp4_16_rows,time_index_scan_fp8_1x8k,time_sparse_decode_bfloat16_1x8k"
    report = json.loads(dunlin("selftest", "--device", "cpu", "--threads", "2", "--only", only, "--json").stdout)
    assert report["checks"] == [] and "limits" not in report
    assert {one["name"]: (one["bytes"], one["flops"]) for one in report["timings"]} == {
        "time_linear_o_nvfp4_16_rows": (6144 * 8192 * 9 / 16, 2 * 16 * 6144 * 8192),
        "time_index_scan_fp8_1x8k": (63 * 128 * 128, 2 * 4 * 63 * 128 * 128),
        "time_sparse_decode_bfloat16_1x8k": (2048 * 4 * 128 * 4 + 8192 * 6, 4 * 2048 * 8192),
    }


def test_selftest_times_a_gpu_without_the_matmul_library():
    result = run("selftest", "--only", "time_add_norm_1_rows", "--json", env=EMULATED)
    report = json.loads(result.stdout)
    assert result.returncode == 0 and [one["name"] for one in report["timings"]] == ["time_add_norm_1_rows"]
    assert report["limits"]["read_bytes_per_second"] > 0
    assert report["limits"]["matmul_flops_per_second"] is None and "no cuBLASLt" in report["limits"]["matmul_source"]
