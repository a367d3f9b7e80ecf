"""What the benchmarks share: starting a server, rates from the times of tokens, and tables."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from m3 import Json

BUILT = Path(__file__).resolve().parents[1] / "build/release/bin"
START_SECONDS = 600


class BenchmarkError(Exception):
    pass


def prefill_rate(result: Json) -> float:
    return float(sum(result["input_lens"]) / sum(result["ttfts"]))


def decode_rate(result: Json) -> float:
    """Tokens a second of all streams together, from the last one's first token to the first one's last."""
    streams = []
    for start, ttft, gaps, tokens in zip(
        result["start_times"], result["ttfts"], result["itls"], result["output_lens"], strict=True
    ):
        # A chunk beyond the number of tokens only closes the stream. Fewer chunks hold several tokens each.
        times = list(accumulate(gaps, initial=start + ttft))[:tokens]
        streams.append((times, (tokens - 1) / max(1, len(times) - 1)))
    begin, end = max(times[0] for times, _ in streams), min(times[-1] for times, _ in streams)
    rate = 0.0
    for times, tokens_per_chunk in streams:
        inside = [moment for moment in times if begin <= moment <= end]
        if len(inside) < 2 or inside[0] == inside[-1]:
            raise BenchmarkError(f"the {len(streams)} streams were never all decoding together")
        rate += tokens_per_chunk * (len(inside) - 1) / (inside[-1] - inside[0])
    return rate


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=child_environment())
    if done.returncode != 0:
        raise BenchmarkError(f"{shlex.join(words)} failed:\n{done.stderr}")
    return done.stdout


def child_environment() -> dict[str, str]:
    """Both servers take settings from variables too, and a proxy would be timed with them."""
    dropped = {name for name in os.environ if name.startswith(("LLAMA_ARG_", "DUNLIN_"))} - {"DUNLIN_CUDA_MODULE"}
    return {name: value for name, value in os.environ.items() if name not in dropped} | {"no_proxy": "127.0.0.1"}


def is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def server_failure(log: Path, cause: object) -> BenchmarkError:
    tail = "\n".join(line[:200] for line in log.read_text(errors="replace").splitlines()[-15:])
    return BenchmarkError(f"{cause}\nIts log, which --keep would keep, ends:\n{tail}")


@contextlib.contextmanager
def running(command: Sequence[str], url: str, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A server, from when it is ready until the block ends."""
    print(f"Starting {shlex.join(command)}", file=sys.stderr)
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=child_environment())
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise server_failure(log, f"{command[0]} did not start (exit status {process.poll()})")
            time.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """A table that also reads well in a terminal. The first line is its head."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled)


def run_program(main: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the server is stopped too
    try:
        main()
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
