import os
from pathlib import Path

import huggingface_hub
import pytest
from harness import SMALL_MODEL


@pytest.fixture(scope="session")
def small_model():
    """The folder of the default model in the hub cache."""
    try:
        return Path(huggingface_hub.snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {SMALL_MODEL}: {error}")
