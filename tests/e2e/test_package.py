"""The archive of `./run package`, unpacked somewhere else."""

import os
import platform
import re
import subprocess
import tarfile
from pathlib import Path

from harness import DUNLIN, REAL_MODULE, ROOT, needs_real_module

TOOLS = Path(os.environ.get("CMAKE_PREFIX_PATH", ROOT / ".envs/build")) / "bin"


@needs_real_module
def test_runs_with_only_glibc_from_outside(tmp_path):
    tools = {"PATH": f"{TOOLS}:{os.environ['PATH']}", "STRIP": f"{platform.machine()}-conda-linux-gnu-strip"}
    command = ["bash", ROOT / "tools/archive.sh", DUNLIN, REAL_MODULE, tmp_path]
    archive = subprocess.check_output(command, env=os.environ | tools, text=True).strip()
    with tarfile.open(archive) as packed:
        assert sum(member.size for member in packed) < 50e6
        packed.extractall(tmp_path / "some where", filter="data")
    (top,) = (tmp_path / "some where").iterdir()

    linked = subprocess.check_output(["ldd", *(top / "bin").iterdir()], env={}, text=True)
    outside = {name for name, path in re.findall(r"(\S+) => (.*)", linked) if not path.startswith(str(top))}
    assert all(re.match(r"lib(c|m|dl|pthread|rt|resolv|util)\.so", name) for name in outside), linked

    chat = [top / "bin/dunlin", "chat", "builtin:m3-mini", "--device", "cpu", "--max-tokens", "3"]
    done = subprocess.run(chat, input="Hello\n", capture_output=True, text=True, errors="replace", env={}, check=True)
    assert "[3 tokens" in done.stderr
