#!/usr/bin/env python3
"""Times Dunlin beside llama.cpp on a slice of MiniMax-M3, through their servers. See docs/benchmarking.md."""

import argparse
import contextlib
import dataclasses
import json
import os
import random
import shlex
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from common import (
    BUILT,
    BenchmarkError,
    decode_rate,
    free_port,
    markdown,
    output_of,
    prefill_rate,
    run_program,
    running,
    server_failure,
)
from m3 import BF16, Costs, Json

DUNLIN, LLAMA = "Dunlin", "llama.cpp"


@dataclass(frozen=True)
class Load:
    """One run of `dunlin bench`."""

    input_len: int
    output_len: int
    streams: int = 1
    rounds: int = 1

    def scaled(self, scale: float) -> "Load":
        output_len = max(min(self.output_len, 8), round(self.output_len * scale))
        return dataclasses.replace(self, input_len=max(1, round(self.input_len * scale)), output_len=output_len)

    @property
    def context(self) -> int:
        """Room for one request, in the steps by which llama.cpp pads its cache."""
        return (self.input_len + self.output_len) // 256 * 256 + 256


@dataclass(frozen=True)
class Row:
    title: str
    load: Load
    rate: Callable[[Json], float]


WARM_UP = Load(48, 2)  # long enough to touch nearly every expert
LONG = Load(8192, 48)
ROWS = {
    "decode": Row("Decode, short context", Load(64, 64), decode_rate),
    "decode-8k": Row("Decode at 8K", LONG, decode_rate),
    "streams": Row("Decode, 16 streams", Load(1, 32, streams=16), decode_rate),
    "prefill": Row("Prefill of 512", Load(512, 1, rounds=2), prefill_rate),
    "prefill-8k": Row("Prefill of 8K", LONG, prefill_rate),
}


class Shapes:
    """What a decoding step must read, from the checkpoint's config and tensor headers."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self.config: Json = config.get("text_config", config)
        self.fixed_bytes = self.expert_bytes = 0
        for shard in folder.glob("*.safetensors"):
            with shard.open("rb") as file:
                header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
            for name, tensor in header.items():
                if name == "__metadata__" or "embed_tokens" in name:
                    continue
                begin, end = tensor["data_offsets"]
                if ".experts." in name:
                    self.expert_bytes += end - begin
                else:
                    self.fixed_bytes += end - begin
        if "sparse_attention_config" not in self.config or not self.expert_bytes:
            raise BenchmarkError(f"{folder} is not a slice of MiniMax-M3; benchmarks/make_slice.py writes one")

    def step_bytes(self, streams: int, context: int) -> float:
        costs = Costs(self.config, BF16)
        weights = self.fixed_bytes + costs.distinct_experts(streams) / costs.experts * self.expert_bytes
        return weights + streams * costs.cache_bytes_read(context - 1)

    def bandwidth_share(self, load: Load, tokens_per_second: float, bytes_per_second: float) -> float:
        step_bytes = self.step_bytes(load.streams, load.input_len + load.output_len // 2)
        return tokens_per_second / load.streams * step_bytes / bytes_per_second


def server_command(args: argparse.Namespace, engine: str, load: Load, port: int) -> list[str]:
    if engine == DUNLIN:
        start = [args.bin / "dunlin", "serve", args.slice]
        flags = f"--served-model-name slice --device cpu --threads {args.threads} --max-model-len {load.context}"
        flags += f" --max-num-seqs {load.streams} {args.dunlin_args}"
    else:
        # MSA needs flash attention and a cache for each slot. The log names the index cache from verbosity 4.
        start = [args.llama_server, "-m", args.gguf]
        flags = f"-t {args.threads} -fa on --no-kv-unified -np {load.streams} -c {load.streams * load.context} -ngl 0"
        # With so few layers it reserves too small a graph to prefill many slots in one pass, and aborts. One token for
        # each slot is still a whole decoding step, and prompts of one token need no other kind.
        flags += f" -ub {load.streams}" if load.streams > 1 else ""
        flags += f" --no-cache-prompt --cache-ram 0 --sse-ping-interval -1 -lv 4 {args.llama_args}"
    return [*map(str, start), "--host", "127.0.0.1", "--port", str(port), *shlex.split(flags)]


def check_real_msa(log: str) -> None:
    if "DENSE attention" in log or "indexer KV cache" not in log:
        raise BenchmarkError("llama.cpp is not running MSA; it needs a recent build, -fa on and a cache for each slot")


@dataclass(frozen=True)
class Server:
    args: argparse.Namespace
    engine: str
    url: str
    log: Path
    process: subprocess.Popen[bytes]

    def failure(self, cause: object) -> BenchmarkError:
        return server_failure(self.log, f"{self.engine}: {cause}")

    def bench(self, load: Load, seed: int, name: str) -> Json:
        path = self.log.with_name(f"{self.engine}-{load.streams}x{load.input_len}+{load.output_len}-{name}.json")
        flags = f"--base-url {self.url} --model slice --seed {seed} --num-warmups 0 --save-detailed"
        flags += f" --random-input-len {load.input_len} --random-output-len {load.output_len}"
        flags += f" --max-concurrency {load.streams} --num-prompts {load.streams * load.rounds}"
        paths = ["--tokenizer", self.args.slice, "--result-filename", path]
        self.process.send_signal(signal.SIGCONT)
        try:
            output_of(self.args.bin / "dunlin", "bench", *flags.split(), *paths)
        except BenchmarkError as error:
            raise self.failure(error) from None
        self.process.send_signal(signal.SIGSTOP)  # an idle server must take no time from the other
        result: Json = json.loads(path.read_bytes())
        for warning in result["warnings"]:
            print(f"warning: {self.engine}: {warning}", file=sys.stderr)
        if result["total_cached_tokens"] or set(result["output_lens"]) != {load.output_len}:
            raise self.failure("a request hit the prefix cache or was cut short")
        if self.engine == LLAMA:
            check_real_msa(self.log.read_text(errors="replace"))
        return result


def fresh_seed() -> int:
    return random.randrange(1 << 32)


@contextlib.contextmanager
def serve(args: argparse.Namespace, engine: str, largest: Load, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", folder / f"{engine}-{largest.streams}.log"
    with running(server_command(args, engine, largest, port), url, log) as process:
        server = Server(args, engine, url, log, process)
        server.bench(WARM_UP.scaled(args.scale), fresh_seed(), "warm-up")
        yield server


def read_bandwidth(args: argparse.Namespace) -> float:
    return float(output_of(args.bin / "bandwidth", args.threads)) * 1e9


@dataclass(frozen=True)
class Run:
    result: Json
    bandwidth: float  # bytes a second


Runs = dict[tuple[Load, str], list[Run]]


def alternate(args: argparse.Namespace, rows: Sequence[Row], servers: Sequence[Server]) -> Runs:
    runs: Runs = {}
    bandwidth = read_bandwidth(args)
    for repeat in range(1, args.repeats + 1):
        for load in dict.fromkeys(row.load for row in rows):
            seed = fresh_seed()
            for server in servers if repeat % 2 else reversed(servers):
                result = server.bench(load, seed, str(repeat))
                before, bandwidth = bandwidth, read_bandwidth(args)
                run = Run(result, (before + bandwidth) / 2)
                runs.setdefault((load, server.engine), []).append(run)
                for row in (row for row in rows if row.load == load):
                    figures = f"{row.rate(result):.1f} tokens/s, memory {run.bandwidth / 1e9:.1f} GB/s"
                    print(f"[{repeat}/{args.repeats}] {row.title}, {server.engine}: {figures}", file=sys.stderr)
    return runs


def run_all(args: argparse.Namespace, rows: Sequence[Row], engines: Sequence[str], folder: Path) -> Runs:
    """Loading is slow, so the rows with the same number of streams share their servers."""
    runs: Runs = {}
    for streams in sorted({row.load.streams for row in rows}, reverse=True):
        group = [row for row in rows if row.load.streams == streams]
        largest = max((row.load for row in group), key=lambda load: load.context)
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(serve(args, engine, largest, folder)) for engine in engines]
            runs |= alternate(args, group, servers)
    return runs


def table(rows: Sequence[Row], engines: Sequence[str], runs: Runs, shapes: Shapes) -> str:
    compared = len(engines) == 2
    head = ["Work", *(f"{engine} tokens/s" for engine in engines), *["Ratio (min to max)"] * compared]
    lines = [head + [f"{engine} bandwidth" for engine in engines]]
    for row in rows:
        rates = [[row.rate(run.result) for run in runs[row.load, engine]] for engine in engines]
        line = [row.title, *(f"{statistics.median(values):.1f}" for values in rates)]
        if compared:
            ratios = [ours / theirs for ours, theirs in zip(*rates, strict=True)]
            line.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        for engine in engines:
            shares = [
                shapes.bandwidth_share(row.load, row.rate(run.result), run.bandwidth) for run in runs[row.load, engine]
            ]
            line.append(f"{statistics.median(shares):.0%}" if row.rate is decode_rate else "")
        lines.append(line)
    return markdown(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slice", type=Path, help="the folder of the checkpoint")
    parser.add_argument("gguf", type=Path, nargs="?", help="its twin for llama.cpp; leave out to time Dunlin alone")
    parser.add_argument("llama_server", type=Path, nargs="?", help="the llama-server program")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every CPU")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies all lengths, for a quick check")
    parser.add_argument("--dunlin-args", default="", metavar="FLAGS", help="more flags for dunlin serve")
    parser.add_argument("--llama-args", default="", metavar="FLAGS", help="more flags for llama-server")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the servers' logs and the raw results here")
    parser.add_argument("--bin", type=Path, default=BUILT, metavar="DIR", help="where dunlin and bandwidth are")
    args = parser.parse_args()
    if args.gguf and not args.llama_server:
        parser.error("give the llama-server program after the GGUF")
    if args.llama_args and not args.gguf:
        parser.error("--llama-args needs the GGUF and the llama-server program")
    if min(args.repeats, args.threads) < 1 or not 0 < args.scale <= 1:
        parser.error("--repeats and --threads must be at least 1, and --scale above 0 and at most 1")
    for path in filter(None, (args.slice / "config.json", args.gguf, args.llama_server)):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    for program in (args.bin / "dunlin", args.bin / "bandwidth"):
        if not program.is_file():
            parser.error(f"{program} is not built; run ./run test")
    args.bin, args.llama_server = args.bin.absolute(), args.llama_server and args.llama_server.absolute()
    return args


def main() -> None:
    args = parse_arguments()
    rows = [dataclasses.replace(ROWS[name], load=ROWS[name].load.scaled(args.scale)) for name in args.rows]
    engines = [DUNLIN, LLAMA] if args.gguf else [DUNLIN]
    shapes = Shapes(args.slice)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        runs = run_all(args, rows, engines, folder)
    bandwidths = [run.bandwidth / 1e9 for repeats in runs.values() for run in repeats]
    print(table(rows, engines, runs, shapes))
    print(
        f"\nThreads: {args.threads}. Repeats: {args.repeats}. Read bandwidth: {statistics.median(bandwidths):.1f} GB/s"
        f" ({min(bandwidths):.1f} to {max(bandwidths):.1f})."
    )
    if args.scale != 1:
        print(f"Lengths are scaled by {args.scale}, so the rows are not what their titles say.")


if __name__ == "__main__":
    run_program(main)
