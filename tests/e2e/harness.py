"""Starts the built program as a user would."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
DUNLIN = Path(os.environ.get("TEST_DUNLIN", ROOT / "build/release/bin/dunlin"))
EMULATED_MODULE = DUNLIN.parent / "libdunlin-cuda-emulated.so"
REAL_MODULE = os.environ.get("TEST_CUDA_MODULE")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# So that `--device auto` means the CPU on every machine. Only `serve("--device", "cuda")` sees the GPUs.
VISIBLE_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES") or "0"}
os.environ["CUDA_VISIBLE_DEVICES"] = ""

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")
needs_real_module = pytest.mark.skipif(not REAL_MODULE, reason="needs TEST_CUDA_MODULE, which ./run test sets")


def dunlin(*args, timeout=120, **options):
    return subprocess.run([DUNLIN, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options)


@dataclass
class Server:
    url: str
    http: httpx.Client
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()


@contextlib.contextmanager
def serve(*args, env=None):
    """Runs `dunlin serve ARGS` on a free port until the block ends."""
    with tempfile.NamedTemporaryFile() as log:
        path = Path(log.name)
        command = [DUNLIN, "serve", *map(str, args), "--port", "0"]
        environment = os.environ | (VISIBLE_GPUS if "cuda" in args else {}) | (env or {})
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + 300
            while not (ready := re.search(r"Ready at (http://\S+)\n", path.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, path.read_text()
                time.sleep(0.02)
            with httpx.Client(base_url=ready[1], timeout=900) as http:
                yield Server(ready[1], http, process, path)
            assert process.poll() in (None, 0), path.read_text()
        finally:
            process.kill()
            process.wait()
