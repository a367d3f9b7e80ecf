#!/usr/bin/env python3
"""Writes a slice of MiniMax-M3 for timing: the real widths and number formats, 4 layers and random weights.

OUT gets a checkpoint in the layout of nvidia/MiniMax-M3-NVFP4. With --gguf it gets slice.gguf instead, with the same
shapes and tokenizer for llama.cpp (Q8_0 for MXFP8, Q4_K for NVFP4). Each is 4.7 GB, built in memory. Needs NumPy.
"""

import argparse
import json
import math
import struct
from collections.abc import Iterator
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np  # type: ignore[import-not-found, unused-ignore]
from m3 import (
    ACTIVE,
    BLOCK,
    CONTEXT,
    DENSE_LAYERS,
    DENSE_WIDTH,
    EPSILON,
    EXPERT_WIDTH,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    ROPE_THETA,
    ROTARY_DIM,
    TOP_BLOCKS,
    Json,
    checkpoint_config,
    text_config,
)

LAYERS, EXPERTS, VOCAB = 4, 32, 32768
EOS_TEXT, EOS = "<|end|>", VOCAB - 1
# An MLP's output has a part common to all tokens. Small branch outputs keep it from skewing the routers.
BRANCH_GAIN = 0.25
E4M3 = np.array([(c & 7) * 2.0**-9 if c < 8 else (8 + (c & 7)) * 2.0 ** ((c >> 3) - 10) for c in range(127)])
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])

rng = np.random.default_rng(0)


class Weight(NamedTuple):
    name: str  # in the checkpoint; "{}" stands for the expert's number
    gguf_name: str
    kind: str  # norm, f32, bf16, 8bit or 4bit
    shape: tuple[int, ...]
    std: float


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: Any


def linear(name: str, gguf: str, kind: str, *shape: int, gain: float = 1.0) -> Weight:
    return Weight(f"{name}.weight", f"{gguf}.weight", kind, shape, gain * shape[-1] ** -0.5)


def norm(name: str, gguf: str, size: int) -> Weight:
    return Weight(f"{name}.weight", f"{gguf}.weight", "norm", (size,), 0.1)


def mlp(prefix: str, names: str, gguf: str, kind: str, width: int, *stack: int) -> Iterator[Weight]:
    gate, up, down = (f"{prefix}.{name}" for name in names.split())
    yield linear(gate, gguf.format("gate"), kind, *stack, width, HIDDEN)
    yield linear(up, gguf.format("up"), kind, *stack, width, HIDDEN)
    yield linear(down, gguf.format("down"), kind, *stack, HIDDEN, width, gain=BRANCH_GAIN)


def weights() -> Iterator[Weight]:
    model, plain = "language_model.model", "gate_proj up_proj down_proj"
    yield Weight(f"{model}.embed_tokens.weight", "token_embd.weight", "bf16", (VOCAB, HIDDEN), 1.0)
    for i in range(LAYERS):
        layer, blk = f"{model}.layers.{i}", f"blk.{i}"
        attn, moe = f"{layer}.self_attn", f"{layer}.block_sparse_moe"
        yield norm(f"{layer}.input_layernorm", f"{blk}.attn_norm", HIDDEN)
        for p, heads in dict(q=HEADS, k=KV_HEADS, v=KV_HEADS).items():
            yield linear(f"{attn}.{p}_proj", f"{blk}.attn_{p}", "8bit", heads * HEAD_DIM, HIDDEN)
        yield from (norm(f"{attn}.{p}_norm", f"{blk}.attn_{p}_norm", HEAD_DIM) for p in "qk")
        yield linear(f"{attn}.o_proj", f"{blk}.attn_output", "8bit", HIDDEN, HEADS * HEAD_DIM, gain=BRANCH_GAIN)
        yield norm(f"{layer}.post_attention_layernorm", f"{blk}.ffn_norm", HIDDEN)
        if i < DENSE_LAYERS:
            yield from mlp(f"{layer}.mlp", plain, blk + ".ffn_{}", "8bit", DENSE_WIDTH)
            continue
        for p, heads in dict(q=KV_HEADS, k=1).items():
            yield linear(f"{attn}.index_{p}_proj", f"{blk}.indexer.{p}_proj", "8bit", heads * HEAD_DIM, HIDDEN)
            yield norm(f"{attn}.index_{p}_norm", f"{blk}.indexer.{p}_norm", HEAD_DIM)
        yield linear(f"{moe}.gate", f"{blk}.ffn_gate_inp", "f32", EXPERTS, HIDDEN)
        yield Weight(f"{moe}.e_score_correction_bias", f"{blk}.exp_probs_b.bias", "f32", (EXPERTS,), 0.002)
        yield from mlp(f"{moe}.shared_experts", plain, blk + ".ffn_{}_shexp", "8bit", EXPERT_WIDTH)
        yield from mlp(moe + ".experts.{}", "w1 w3 w2", blk + ".ffn_{}_exps", "4bit", EXPERT_WIDTH, EXPERTS)
    yield norm(f"{model}.norm", "output_norm", HIDDEN)
    yield linear("language_model.lm_head", "output", "bf16", VOCAB, HIDDEN, gain=3.0)


def random_bytes(count: int) -> Any:
    return rng.bit_generator.random_raw(count // 8).view(np.uint8)


def bell(std: float) -> Any:
    """65,536 normal values whose mean is exactly zero."""
    half = rng.normal(0, std, 1 << 15)
    return np.concatenate([half, -half])


def draw(table: Any, count: int) -> Any:
    """Samples a table of 65,536 encoded values, which is far faster than encoding each weight."""
    return table[random_bytes(2 * count).view(np.uint16)]


def rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def unquantised(w: Weight, name: str) -> Tensor:
    if w.kind == "f32":
        return Tensor(name, "F32", w.shape, rng.normal(0, w.std, w.shape).astype(np.float32))
    table = (bell(w.std).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return Tensor(name, "BF16", w.shape, draw(table, math.prod(w.shape)))


def checkpoint_tensors(w: Weight) -> Iterator[Tensor]:
    if w.kind == "8bit":
        (rows, cols), exponent = w.shape, round(math.log2(w.std / 128))
        powers = rng.integers(-1, 1, (rows, cols // 32), np.int8)  # block scales of 2^exponent and half that
        values = bell(w.std / 2.0**exponent / rms([0.5, 1]))
        codes = np.searchsorted((E4M3[:-1] + E4M3[1:]) / 2, np.abs(values)) + 128 * (values < 0)
        yield Tensor(w.name, "F8_E4M3", w.shape, draw(codes.astype(np.uint8), rows * cols))
        yield Tensor(f"{w.name}_scale_inv", "U8", powers.shape, (powers + (127 + exponent)).astype(np.uint8))
    elif w.kind == "4bit":
        experts, rows, cols = w.shape
        outer = w.std / rms(E2M1) / rms(E4M3[0x68:0x78])
        for name in map(w.name.format, range(experts)):
            yield Tensor(name, "U8", (rows, cols // 2), random_bytes(rows * cols // 2))
            yield Tensor(f"{name}_scale", "F8_E4M3", (rows, cols // 16), 0x68 + (random_bytes(rows * cols // 16) & 15))
            yield Tensor(f"{name}_scale_2", "F32", (), np.array([outer], np.float32))
            yield Tensor(name.removesuffix("weight") + "input_scale", "F32", (), np.ones(1, np.float32))
    else:
        yield unquantised(w, w.name)


def gguf_tensor(w: Weight) -> Tensor:
    if w.kind == "norm":  # GGUF stores 1 + w
        return Tensor(w.gguf_name, "F32", w.shape, rng.normal(1, w.std, w.shape).astype(np.float32))
    if w.kind not in ("8bit", "4bit"):
        return unquantised(w, w.gguf_name)
    count, spread = math.prod(w.shape), rng.uniform(0.7, 1.3, 1 << 16)
    if w.kind == "8bit":  # 34 bytes: a float16 scale, then 32 codes from -127 to 127
        blocks = random_bytes(count // 32 * 34).reshape(-1, 34)
        np.putmask(blocks, blocks == 0x80, 0)
        steps = spread * w.std / np.arange(-127, 128).std()
        blocks.view(np.float16)[:, 0] = draw(steps.astype(np.float16), len(blocks))
        return Tensor(w.gguf_name, "Q8_0", w.shape, blocks)
    # 144 bytes: float16 scale and offset, their sixteen 6-bit multipliers (all 1 here), then 256 codes from 0 to 15
    blocks = random_bytes(count // 256 * 144).reshape(-1, 144)
    steps = spread * w.std / np.arange(16).std()
    blocks.view(np.float16)[:, :2] = draw(np.stack([steps, 7.5 * steps], 1).astype(np.float16), len(blocks))
    blocks[:, 4:16] = [0x01] * 8 + [0x11] * 4
    return Tensor(w.gguf_name, "Q4_K", w.shape, blocks)


def vocabulary() -> tuple[list[str], list[str]]:
    """A byte-level BPE's tokens and merges: the bytes, then " a", " b", ... " aa", ... as far as there is room."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_tokens = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))]
    spellings = chain.from_iterable(product(ascii_lowercase, repeat=length) for length in range(1, 5))
    words = ["Ġ" + "".join(letters) for letters in islice(spellings, EOS - len(byte_tokens))]
    return byte_tokens + words, [f"{word[:-1]} {word[-1]}" for word in words]


def tokenizer() -> Json:
    tokens, merges = vocabulary()
    byte_level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=True)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return dict(
        version="1.0",
        added_tokens=[dict(id=EOS, content=EOS_TEXT, special=True, **plain)],
        pre_tokenizer=byte_level,
        decoder=byte_level,
        model=dict(type="BPE", vocab={token: i for i, token in enumerate(tokens)}, merges=merges),
    )


def config(tensors: list[Tensor]) -> Json:
    formats = dict(weight_scale_inv=dict(quant_algo="MXFP8"), weight_scale=dict(quant_algo="NVFP4", group_size=16))
    parts = (tensor.name.rsplit(".", 1) for tensor in tensors)
    layers = {module: formats[part] for module, part in parts if part in formats}
    quantization = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION", quantized_layers=layers)
    return checkpoint_config(text_config(LAYERS, EXPERTS, VOCAB), quantization)


def write_checkpoint(out: Path) -> None:
    tensors = [tensor for w in weights() for tensor in checkpoint_tensors(w)]
    tensors.sort(key=lambda tensor: -tensor.data.itemsize)  # keeps every tensor aligned
    header, size = {}, 0
    for t in tensors:
        header[t.name] = dict(dtype=t.dtype, shape=t.shape, data_offsets=[size, size + t.data.nbytes])
        size += t.data.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with (out / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.writelines(t.data.data for t in tensors)
    files = dict(
        config=config(tensors),
        generation_config=dict(eos_token_id=EOS),
        tokenizer=tokenizer(),
        tokenizer_config=dict(tokenizer_class="PreTrainedTokenizerFast", eos_token=EOS_TEXT),
    )
    for name, value in files.items():
        (out / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def gguf_metadata() -> Json:
    model = {
        "block_count": LAYERS, "leading_dense_block_count": DENSE_LAYERS, "context_length": CONTEXT,
        "embedding_length": HIDDEN, "feed_forward_length": DENSE_WIDTH, "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_count": EXPERTS, "expert_used_count": ACTIVE, "expert_shared_count": 1,
        "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.0,  # 2 is sigmoid
        "rope.freq_base": ROPE_THETA, "rope.dimension_count": ROTARY_DIM, "attention.layer_norm_rms_epsilon": EPSILON,
        "attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM, "attention.value_length": HEAD_DIM,
        "attention.indexer.head_count": KV_HEADS, "attention.indexer.key_length": HEAD_DIM,
        "attention.indexer.top_k": TOP_BLOCKS, "attention.indexer.block_size": BLOCK,
        "attention.indexer.local_blocks": 1,
    }  # fmt: skip
    tokens, merges = vocabulary()
    normal, control = 1, 3
    text = dict(
        model="gpt2", pre="gpt-2", tokens=[*tokens, EOS_TEXT], token_type=[normal] * len(tokens) + [control],
        merges=merges, bos_token_id=EOS, eos_token_id=EOS, add_bos_token=False,
    )  # fmt: skip
    return {
        "general.architecture": "minimax-m3",
        **{f"minimax-m3.{key}": value for key, value in model.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in text.items()},
    }


def gguf_value(value: Any, in_array: bool = False) -> tuple[int, bytes]:
    """The GGUF type number and the encoding of a metadata value."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [gguf_value(item, True) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    number, layout = {bool: (7, "<?"), float: (6, "<f"), int: (5, "<i") if in_array else (4, "<I")}[type(value)]
    return number, struct.pack(layout, value)


def write_gguf(out: Path) -> None:
    types = dict(F32=0, Q8_0=8, Q4_K=12, BF16=30)
    tensors, metadata, offset = [gguf_tensor(w) for w in weights()], gguf_metadata(), 0
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        number, data = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", number) + data
    for t in tensors:
        rank = len(t.shape)
        header += gguf_value(t.name)[1] + struct.pack(f"<I{rank}QIQ", rank, *t.shape[::-1], types[t.dtype], offset)
        offset += t.data.nbytes  # every size is a multiple of GGUF's 32-byte alignment
    with (out / "slice.gguf").open("wb") as file:
        file.write(header + bytes(-len(header) % 32))
        file.writelines(t.data.data for t in tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--gguf", action="store_true", help="write the twin for llama.cpp")
    args = parser.parse_args()
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        (write_gguf if args.gguf else write_checkpoint)(args.out)
    except OSError as error:
        parser.exit(1, f"error: cannot write to {args.out}: {error.strerror}\n")


if __name__ == "__main__":
    main()
