"""A bad checkpoint is refused before the load, by file or setting and with a remedy."""

import gzip
import json
import math
import os
import shutil

import pytest
import torch
from harness import SHARED, dunlin, needs_shared
from miniatures import INDEX, write_shards
from oracle import assert_same, complete, miniature, random_prompt, serve_tokens
from safetensors.torch import load_file, save_file

SHARD = "model-00002-of-00003.safetensors"
LAYER = "language_model.model.layers.1"
QUERY = f"{LAYER}.self_attn.q_proj"
EXPERT = f"{LAYER}.block_sparse_moe.experts.5.w3"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(miniature("nvidia").folder, tmp_path / "model")


def assert_refused(folder, *phrases):
    result = dunlin("serve", folder, "--skip-tokenizer-init", "--port", 0, timeout=60)
    assert result.returncode == 1, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr
    return result.stderr


def read_tensors(folder):
    return {name: t.clone() for shard in folder.glob("*.safetensors") for name, t in load_file(shard).items()}


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def move_in_index(folder, file):
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({f"{QUERY}.weight": file}))


def configure(folder, **text):
    edit_json(folder / "config.json", lambda config: config["text_config"].update(text))


FILE_FAULTS = {
    "missing shard": (lambda f: (f / SHARD).unlink(), SHARD, "missing; download"),
    "truncated shard": (lambda f: os.truncate(f / SHARD, (f / SHARD).stat().st_size - 1), SHARD, "truncated"),
    "lfs pointer": (
        lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
        SHARD,
        "lfs pull",
    ),
    "missing index": (lambda f: (f / INDEX).unlink(), INDEX, "download the index"),
    "truncated index": (lambda f: os.truncate(f / INDEX, 100), INDEX, "not valid JSON"),
    "index leads up": (lambda f: move_in_index(f, f"../model/{SHARD}"), INDEX, "inside the checkpoint's folder"),
    "index is absolute": (lambda f: move_in_index(f, str(f / SHARD)), INDEX, "inside the checkpoint's folder"),
    "shard twice": (lambda f: move_in_index(f, shutil.copy(f / SHARD, f / "old").name), "old", "repeats"),
    "index is ahead": (lambda f: edit_json(f / INDEX, lambda i: i["weight_map"].update(x=SHARD)), SHARD, "lacks"),
    "no weights": (lambda f: [path.unlink() for path in f.glob("model*")], "--load-format dummy"),
    "no config": (lambda f: (f / "config.json").unlink(), "has no config.json"),
    "truncated config": (lambda f: os.truncate(f / "config.json", 100), "config.json is not valid JSON"),
    "unsupported config": (lambda f: configure(f, attention_output_gate=True), "text_config.attention_output_gate"),
    "config of another size": (lambda f: configure(f, vocab_size=300), "embed_tokens", "[256, 128]", "[300, 128]"),
    "config with fewer experts": (lambda f: configure(f, num_local_experts=7), "gate.weight", "[7, 128]"),
    "config without formats": (
        lambda f: edit_json(f / "config.json", lambda config: config.pop("quantization_config")),
        "stored as MXFP8",
        "quantization_config",
    ),
}


@pytest.mark.parametrize("fault", FILE_FAULTS)
def test_faulty_files(folder, fault):
    damage, *phrases = FILE_FAULTS[fault]
    damage(folder)
    assert_refused(folder, *phrases)


TENSOR_FAULTS = {
    "missing matrix": (f"{EXPERT}.weight", None, "has no tensor"),
    "missing scales": (f"{QUERY}.weight_scale_inv", None, "has no tensor"),
    "missing indexer": (f"{LAYER}.self_attn.index_k_proj.weight", None, "has no tensor"),
    "transposed": (f"{QUERY}.weight", lambda t: t.T, "has shape [128, 1024]"),
    "short scales": (f"{EXPERT}.weight_scale", lambda t: t[:, :4], "calls for [64, 8]"),
    "float16 matrix": ("language_model.lm_head.weight", lambda t: t.half(), "F16"),
    "block fp8": (f"{QUERY}.weight_scale_inv", lambda t: torch.ones(8, 1), "block scales"),
    "mxfp4": (f"{EXPERT}.weight_scale", lambda t: torch.ones(64, 4, dtype=torch.uint8), "MXFP4"),
    "int4": (f"{EXPERT}.weight", lambda t: t.view(torch.int32), "INT4"),
    "two global scales": (f"{EXPERT}.weight_scale_2", lambda t: t.repeat(2), "has shape [2]"),
    "nan global scale": (f"{EXPERT}.weight_scale_2", lambda t: t * math.nan, "not finite"),
    "zero cache scale": (f"{LAYER}.self_attn.k_proj.k_scale", lambda t: torch.tensor(0.0), "must be positive"),
    "integer norm": (f"{LAYER}.input_layernorm.weight", lambda t: t.short(), "I16"),
    "bias": (f"{QUERY}.bias", lambda t: torch.zeros(1024), "does not use"),
    "index values": (f"{LAYER}.self_attn.index_v_proj.weight", lambda t: torch.zeros(128, 128), "does not use"),
}


@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_faulty_tensors(folder, fault):
    name, change, phrase = TENSOR_FAULTS[fault]
    tensors = read_tensors(folder)
    original = tensors.pop(name, None)
    write_shards(folder, tensors | ({name: change(original)} if change else {}))
    assert_refused(folder, name, phrase)


@pytest.mark.parametrize("exclusions", [[], ["*"]], ids=["too few", "too many"])
def test_loose_exclusions_are_reported_and_the_tensors_believed(tmp_path, exclusions):
    oracle = miniature("brandonmusic")
    folder = shutil.copytree(oracle.folder, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(ignore=exclusions))
    prompt = random_prompt(5)
    with serve_tokens(folder) as server:
        assert "reading it as stored" in server.log
        assert_same([complete(server, prompt)], [oracle.greedy(prompt)])


def test_one_file_behind_links_in_a_read_only_folder_with_windows_text(folder, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    save_file(read_tensors(folder), blobs / "model.safetensors")
    config = json.dumps(json.loads((folder / "config.json").read_text()), indent=1)
    (blobs / "config.json").write_text(f"\n{config}\n\n", encoding="utf-8-sig", newline="\r\n")
    for blob in blobs.iterdir():
        blob.chmod(0o444)
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    snapshot.chmod(0o555)
    prompt = random_prompt(5)
    with serve_tokens(snapshot) as server:
        assert_same([complete(server, prompt)], [miniature("nvidia").greedy(prompt)])


def write_hollow_shard(path, tensors):
    """Writes the header, and leaves the data as a hole that takes no disk."""
    header, end = {}, 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: math.prod(item[1][1])):
        size = math.prod(shape) * {"F32": 4, "BF16": 2}.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)


def full_size_tensors(algorithms):
    hidden = 6144
    tensors = {
        f"language_model.{name}.weight": ("BF16", [200064, hidden]) for name in ("lm_head", "model.embed_tokens")
    }
    norms = {"language_model.model.norm": hidden}
    for i in range(60):
        layer = f"language_model.model.layers.{i}"
        norms |= {f"{layer}.{name}_layernorm": hidden for name in ("input", "post_attention")}
        norms |= {f"{layer}.self_attn.{name}_norm": 128 for name in ["q", "k"] + ["index_q", "index_k"] * (i >= 3)}
        if i >= 3:
            tensors[f"{layer}.block_sparse_moe.gate.weight"] = ("F32", [128, hidden])
            tensors[f"{layer}.block_sparse_moe.e_score_correction_bias"] = ("F32", [128])
    tensors |= {f"{name}.weight": ("BF16", [size]) for name, size in norms.items()}
    sides = {"q_proj": 8192, "o_proj": 8192, "k_proj": 512, "v_proj": 512, "index_q_proj": 512, "index_k_proj": 128}
    for module, algorithm in algorithms.items():
        kind = module.split(".")[-1]
        side = sides.get(kind, 12288 if ".mlp." in module else 3072)
        rows, cols = (hidden, side) if kind in ("o_proj", "down_proj", "w2") else (side, hidden)
        if algorithm["quant_algo"] == "MXFP8":
            parts = {"weight": ("F8_E4M3", [rows, cols]), "weight_scale_inv": ("U8", [rows, cols // 32])}
        else:
            parts = {"weight": ("U8", [rows, cols // 2]), "weight_scale": ("F8_E4M3", [rows, cols // 16])}
            parts |= {"weight_scale_2": ("F32", []), "input_scale": ("F32", [])}
        tensors |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
    return tensors


@needs_shared
def test_one_stray_tensor_is_found_in_the_full_size_nvidia_checkpoint(tmp_path):
    for packed in (SHARED / "data/configs/nvidia-MiniMax-M3-NVFP4").glob("*.gz"):
        (tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = full_size_tensors(config["quantization_config"]["quantized_layers"]) | {"stray": ("F32", [])}
    names, files = list(tensors), {}
    for shard in range(31):
        files |= dict.fromkeys(names[shard::31], f"{shard}.safetensors")
        write_hollow_shard(tmp_path / f"{shard}.safetensors", {name: tensors[name] for name in names[shard::31]})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    assert assert_refused(tmp_path, "does not use").endswith(":\n  stray\n")
