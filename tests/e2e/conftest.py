import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from harness import SHARED, SMALL_MODEL, serve
from scripted import scripted
from text_driver import text_driver


def made_by(shared_script, folder):
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    subprocess.run([sys.executable, SHARED / shared_script, folder], check=True)
    return folder


@pytest.fixture(scope="session")
def small_model():
    """The folder of the default model in the hub cache."""
    try:
        return Path(huggingface_hub.snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {SMALL_MODEL}: {error}")


@pytest.fixture(scope="session")
def m3_tokenizer(tmp_path_factory):
    """A folder with the published tokenizer files and chat template of MiniMax-M3."""
    return made_by("data/chat/build_tokenizer.py", tmp_path_factory.mktemp("m3_tokenizer"))


@pytest.fixture(scope="session")
def m31_tokenizer(m3_tokenizer, tmp_path_factory):
    """The same, with the chat template of M3.1-Flash."""
    folder = shutil.copytree(m3_tokenizer, tmp_path_factory.mktemp("m31") / "tokenizer")
    shutil.copy(SHARED / "data/chat/chat_template.m3.1-flash.jinja", folder / "chat_template.jinja")
    return folder


@pytest.fixture(scope="session")
def rehearsed_folder(tmp_path_factory):
    """Its `target` is a miniature M3 that recites the dialogues of its expected.json."""
    return made_by("tools/make_rehearsed.py", tmp_path_factory.mktemp("rehearsed"))


@pytest.fixture(scope="session")
def rehearsed(rehearsed_folder):
    """A server of that model, called `m3`, with its `dialogues` by name. Send temperature 0."""
    with serve(rehearsed_folder / "target", "--served-model-name", "m3", "--max-model-len", 4096) as server:
        dialogues = json.loads((rehearsed_folder / "expected.json").read_text())["dialogues"]
        server.dialogues = {dialogue["name"]: dialogue for dialogue in dialogues}
        yield server


@pytest.fixture(scope="module")
def server():
    """Scripted, with the byte tokenizer. Some modules have their own."""
    with scripted() as running:
        yield running


@pytest.fixture(scope="module")
def m3(m3_tokenizer):
    """Scripted, with M3's tokenizer and template."""
    with scripted(folder=m3_tokenizer) as running:
        yield running


@pytest.fixture(scope="module")
def text():
    """Calls the text library."""
    with text_driver() as call:
        yield call
