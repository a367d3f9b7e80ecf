#!/usr/bin/env python3
"""Times a slice of MiniMax-M3 on a GPU, through the server, against that GPU's limits. See docs/benchmarking.md."""

import argparse
import contextlib
import dataclasses
import http.client
import json
import random
import re
import shlex
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from common import (
    BUILT,
    BenchmarkError,
    decode_rate,
    free_port,
    markdown,
    output_of,
    run_program,
    running,
    server_failure,
)
from m3 import BF16, BLOCK, DENSE_LAYERS, Costs, Json, checkpoint_config, text_config

SPARSE_LAYERS, EXPERTS, VOCABULARY = 12, 128, 200064
QUANTIZATION = dict(quant_method="mxfp8", moe_quant_algo="NVFP4", ignored_layers=["lm_head"])
FP8 = 1
STEP_TOKENS = 8192
ROOM_TO_RUN = 6e9  # bytes, for activations, scratch and the driver
SCANS = "time_index_scan"


@dataclass(frozen=True)
class Row:
    title: str
    prompt: int
    streams: int = 1
    steps: int = 0  # in which every stream decodes; none for a prefill
    repeats: int = 1

    @property
    def reply(self) -> int:
        """The first stream already decodes while the others' prompts are read."""
        return 1 + self.steps + (self.streams - 1) * self.prompt // STEP_TOKENS

    @property
    def context(self) -> int:
        return -(-(self.prompt + self.reply) // BLOCK) * BLOCK


ROWS = {
    "decode-1": Row("Decode, batch 1 at 1K", 1024, 1, 256),
    "decode-16": Row("Decode, batch 16 at 1K", 1024, 16, 128),
    "decode-64": Row("Decode, batch 64 at 1K", 1024, 64, 96),
    "prefill-8k": Row("Prefill of 8K", 8192, repeats=3),
    "decode-1-128k": Row("Decode, batch 1 at 128K", 131072, 1, 256),
    "decode-8-128k": Row("Decode, batch 8 at 128K", 131072, 8, 128),
    "prefill-128k": Row("Prefill of 128K", 131072),
}
GROUPS = {"short": list(ROWS)[:4], "all": [*ROWS, "scan"]}


@dataclass(frozen=True)
class Stream:
    start: float
    times: list[float]  # of each token


def run_streams(port: int, row: Row, vocabulary: int) -> list[Stream]:
    """One request has all the prompts, so that they arrive together."""
    prompts = [random.choices(range(vocabulary), k=row.prompt) for _ in range(row.streams)]
    # Greedy replies of random weights fall into shared cycles, and so share experts. Sampled ones do not.
    body = json.dumps(dict(prompt=prompts, max_tokens=row.reply, temperature=1, ignore_eos=True, stream=True))
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", body.encode(), {"Content-Type": "application/json"})
        lines = [(time.perf_counter(), line) for line in connection.getresponse()]
    streams = [Stream(start, []) for _ in prompts]
    for moment, line in lines:
        if b'"error"' in line:
            raise BenchmarkError(f"a request failed: {line.decode().strip()}")
        for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else []:
            streams[choice["index"]].times.extend([moment] * len(choice["token_ids"]))
    if any(len(one.times) != row.reply for one in streams):
        raise BenchmarkError("a reply was cut short")
    return streams


def decode_line(row: Row, streams: list[Stream], costs: Costs, limits: Json) -> list[str]:
    rate = decode_rate(
        {
            "start_times": [one.start for one in streams],
            "ttfts": [one.times[0] - one.start for one in streams],
            "itls": [[later - earlier for earlier, later in pairwise(one.times)] for one in streams],
            "output_lens": [row.reply] * row.streams,
        }
    )
    seconds = row.streams / rate
    needed = statistics.fmean(costs.step_bytes(row.streams, row.prompt + i) for i in range(row.steps))
    return bandwidth_line(row.title, f"{seconds * 1e3:.3f} ms a step, {rate:,.0f} tokens/s", needed, seconds, limits)


def bandwidth_line(title: str, measured: str, needed: float, seconds: float, limits: Json) -> list[str]:
    share = needed / seconds / limits["read_bytes_per_second"]
    return [title, measured, f"{needed / 1e9:.3f} GB", f"{needed / seconds / 1e9:,.0f} GB/s", f"{share:.1%}"]


def prefill_line(row: Row, streams: list[Stream], costs: Costs, limits: Json) -> list[str]:
    seconds = statistics.median(one.times[0] - one.start for one in streams)
    flops = costs.prefill_flops(row.prompt)
    limit = limits["matmul_flops_per_second"]
    share = f"{flops / seconds / limit:.1%}" if limit else "unknown"
    measured = f"{seconds:.3f} s, {row.prompt / seconds:,.0f} tokens/s"
    return [row.title, measured, f"{flops / 1e12:.1f} TFLOP", f"{flops / seconds / 1e12:,.0f} TFLOP/s", share]


def scan_lines(report: Json) -> list[list[str]]:
    return [
        bandwidth_line(one["name"], f"{one['seconds'] * 1e6:.1f} us", one["bytes"], one["seconds"], report["limits"])
        for one in report["timings"]
        if one["name"].startswith(SCANS)
    ]


def cache_bytes(costs: Costs, rows: list[Row]) -> int:
    return costs.cache_bytes(max(row.streams * row.context for row in rows))


def slice_config(sparse_layers: int, overrides: Json) -> Json:
    return text_config(DENSE_LAYERS + sparse_layers, EXPERTS, VOCABULARY) | overrides


def layers_that_fit(memory_bytes: int, overrides: Json) -> int:
    """For the whole table, so that the slice does not depend on the rows chosen."""
    for layers in range(SPARSE_LAYERS, 0, -1):
        costs = Costs(slice_config(layers, overrides), FP8)
        weights = costs.weight_bytes(costs.experts) + costs.head_weights * BF16
        if weights + cache_bytes(costs, list(ROWS.values())) + ROOM_TO_RUN <= memory_bytes:
            return layers
    raise BenchmarkError("the GPU is too small for the whole table; try --sparse-layers 1 --rows short")


def measure(args: argparse.Namespace, text: Json, limits: Json, folder: Path) -> list[list[str]]:
    rows = [row for name, row in ROWS.items() if name in args.rows]
    rows = [dataclasses.replace(row, prompt=max(1, round(row.prompt * args.scale))) for row in rows]
    if not rows:
        return []
    (folder / "config.json").write_text(json.dumps(checkpoint_config(text, QUANTIZATION)))
    costs, port, log = Costs(text, FP8), free_port(), folder / "server.log"
    flags = f"--load-format dummy --skip-tokenizer-init --device cuda --kv-cache-dtype fp8 --port {port}"
    flags += f" --max-num-batched-tokens {STEP_TOKENS} --max-model-len {max(row.context for row in rows)}"
    flags += f" --kv-cache-memory-bytes {cache_bytes(costs, rows)} {args.dunlin_args}"
    command = [str(args.bin / "dunlin"), "serve", str(folder), *shlex.split(flags)]
    start = time.perf_counter()
    with running(command, f"http://127.0.0.1:{port}", log):
        ready = time.perf_counter() - start
        loading = float(re.findall(r"Loaded the weights in ([\d.]+) s", log.read_text())[0])
        lines = [["Ready, beyond loading", f"{ready - loading:.1f} s (and {loading:.1f} s to load)", "", "", ""]]
        try:
            run_streams(port, Row("Warm-up", min(rows[0].prompt, 256), 1, 8), text["vocab_size"])
            for row in rows:
                streams = [one for _ in range(row.repeats) for one in run_streams(port, row, text["vocab_size"])]
                lines.append((decode_line if row.steps else prefill_line)(row, streams, costs, limits))
                print(", ".join(lines[-1]), file=sys.stderr)
        except (BenchmarkError, OSError, http.client.HTTPException) as error:
            raise server_failure(log, error) from None
    return lines


def read_selftest(args: argparse.Namespace, folder: Path) -> Json:
    only = SCANS if "scan" in args.rows else "limits"
    command = [args.bin / "dunlin", "selftest", "--device", "cuda", "--json", "--only", only]
    printed = args.selftest.read_text() if args.selftest else output_of(*command)
    (folder / "selftest.json").write_text(printed)
    try:
        report: Json = json.loads(printed)
        return {key: report[key] for key in ("device", "memory_bytes", "limits", "timings")}
    except (ValueError, KeyError, TypeError):
        raise BenchmarkError(
            f"{args.selftest or 'the report'} is not what `dunlin selftest --json` prints on a GPU"
        ) from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*ROWS, "scan", *GROUPS]
    parser.add_argument("--rows", nargs="+", choices=names, default=["all"], help="short is the rows at 1K and 8K")
    parser.add_argument("--sparse-layers", type=int, metavar="N", help=f"default: {SPARSE_LAYERS}, or as many as fit")
    parser.add_argument("--selftest", type=Path, metavar="FILE", help="take the limits from an earlier selftest.json")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the prompts' lengths, for a quick check")
    parser.add_argument("--override", type=json.loads, default={}, metavar="JSON", help="other values for the config")
    parser.add_argument("--dunlin-args", default="", metavar="FLAGS", help="more flags for dunlin serve")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the config, the log and selftest.json here")
    parser.add_argument("--bin", type=Path, default=BUILT, metavar="DIR", help="where dunlin is")
    args = parser.parse_args()
    if (args.sparse_layers is not None and args.sparse_layers < 1) or not 0 < args.scale <= 1:
        parser.error("--sparse-layers must be at least 1, and --scale above 0 and at most 1")
    if not isinstance(args.override, dict):
        parser.error("--override must be a JSON object")
    if not (args.bin / "dunlin").is_file():
        parser.error(f"{args.bin / 'dunlin'} is not built; run ./run --version")
    args.bin = args.bin.absolute()
    args.rows = {row for name in args.rows for row in GROUPS.get(name, [name])}
    return args


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        report = read_selftest(args, folder)
        layers = args.sparse_layers or layers_that_fit(report["memory_bytes"], args.override)
        lines = measure(args, slice_config(layers, args.override), report["limits"], folder)
    lines += scan_lines(report) if "scan" in args.rows else []
    print(markdown([["Work", "Measured", "Must read or compute", "Rate", "Of the limit"], *lines]))
    limits = report["limits"]
    matmul = f"{limits['matmul_flops_per_second'] / 1e12:,.0f}" if limits["matmul_flops_per_second"] else "unknown"
    print(
        f"\n{report['device']}, with {DENSE_LAYERS} dense and {layers} sparse layers.\n"
        f"Limits, from {args.selftest or 'this run'}: {limits['read_bytes_per_second'] / 1e9:,.0f} GB/s read, and"
        f" {matmul} TFLOP/s in BF16 ({limits['matmul_source']}).\n"
        "A batch's bytes assume that rows choose experts evenly and independently."
    )
    if args.scale != 1 or args.override:
        print("The lengths or the config were changed, so the rows are not what their titles say.")


if __name__ == "__main__":
    run_program(main)
