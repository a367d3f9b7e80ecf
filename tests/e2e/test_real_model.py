"""The numerics of a trained model, whose outliers random weights do not have."""

import json
import subprocess
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from harness import DUNLIN
from oracle import Oracle, assert_same, complete, serve_tokens


def test_reference_matches_transformers(small_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(small_model).encode("The dunlin is a small wading bird that")
    with serve_tokens(small_model) as server:
        assert_same([complete(server, prompt)], [Oracle(model, small_model).greedy(prompt)])


@pytest.mark.parametrize("length", [600, pytest.param(4000, marks=pytest.mark.full)])
def test_the_default_device_stays_close_to_reference_on_prose_and_code(small_model, tmp_path, length, record_property):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    # A chapter of Python's manual, and a module of its library.
    texts = (topics["execmodel"] + topics["objects"], Path(textwrap.__file__).read_text())
    tokens = [token for text in texts for token in tokenizer.encode(text)[: length // 2]]
    assert len(tokens) == length
    (tmp_path / "tokens.json").write_text(json.dumps(tokens))
    command = [DUNLIN.with_name("kl_divergence"), small_model, tmp_path / "tokens.json"]
    divergence = float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)
    record_property("mean_kl", divergence)
    assert 0 < divergence <= 0.005
