import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from harness import SHARED, SMALL_MODEL
from text_driver import text_driver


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
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    folder = tmp_path_factory.mktemp("m3_tokenizer")
    subprocess.run([sys.executable, SHARED / "data/chat/build_tokenizer.py", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def text():
    """Calls the text library."""
    with text_driver() as call:
        yield call
