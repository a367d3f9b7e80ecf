"""Writes small random checkpoints in the published layouts, each with the transformers model of the same weights."""

import copy
import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from quantise import bf16, mxfp8, nvfp4, packed_nvfp4
from safetensors.torch import save_file

VOCABULARY = 256
SHARDS = 3
INDEX = "model.safetensors.index.json"


def m3_text(*, heads=8, kv_heads=4, head_dim=128, hidden=128, top_blocks=3, local_blocks=1, moe=(0, 1, 1), sparse=None):
    sparse = list(sparse or moe)
    return {
        "vocab_size": VOCABULARY,
        "eos_token_id": 2,
        "bos_token_id": 1,
        "hidden_size": hidden,
        "num_hidden_layers": len(moe),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "rotary_dim": head_dim // 2,
        "partial_rotary_factor": 0.5,
        "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "moe_layer_freq": list(moe),
        # Three different widths, so that taking one for another shows.
        "dense_intermediate_size": 160,
        "shared_intermediate_size": 96,
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 2.0,
        "sparse_attention_config": {
            "sparse_attention_freq": sparse,
            "sparse_disable_index_value": sparse,
            "sparse_num_index_heads": kv_heads,
            "sparse_index_dim": head_dim,
            "sparse_block_size": 128,
            "sparse_topk_blocks": top_blocks,
            "sparse_local_block": local_blocks,
        },
    }


def is_projection(module):
    return module.startswith("model.layers.")


def is_expert(module):
    return ".experts." in module


def nvidia_encoder(module):
    return nvfp4 if is_expert(module) else mxfp8 if is_projection(module) else bf16


def brandonmusic_encoder(module):
    return nvfp4 if is_expert(module) or module.endswith("down_proj") else bf16


def mixed_encoder(module):
    """No two parts of a fused matrix are alike, and even the head is quantised."""
    if is_expert(module) and module.endswith(("gate_proj", "up_proj")):
        return functools.partial(nvfp4, headroom=1 if module.endswith("gate_proj") else 5)
    encoders = {"q_proj": mxfp8, "k_proj": nvfp4, "gate_proj": packed_nvfp4, "up_proj": mxfp8, "lm_head": mxfp8}
    return encoders.get(module.split(".")[-1], bf16)


def mxfp8_settings(algorithms, **more):
    ignored = [module for module, algorithm in algorithms.items() if not algorithm]
    return {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ignored} | more


def listed_settings(algorithms):
    layers = {module: {"quant_algo": algorithm} for module, algorithm in algorithms.items() if algorithm}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def brandonmusic_settings(_algorithms):
    ignored = ["lm_head", "*gate_up_proj", *(f"model.language_model.layers.{i}.self_attn*" for i in range(3))]
    cache = {"dynamic": False, "num_bits": 8, "type": "float"}
    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored, "kv_cache_scheme": cache}


@dataclass(frozen=True)
class Layout:
    text: dict = field(default_factory=m3_text)
    encoder: Callable = lambda module: bf16
    settings: Callable | None = None  # from each module's algorithm to quantization_config
    minimax_names: bool = True  # and MiniMax's spelling of the config; otherwise those of transformers
    fused: str = "$^"  # matches the gate_up_proj modules that are stored whole
    encode_halves: bool = False  # gives a gate and its up their own scales and formats
    cache_scales: bool = False


BRANDONMUSIC = {
    "encoder": brandonmusic_encoder,
    "settings": brandonmusic_settings,
    "minimax_names": False,
    "fused": r"(mlp|shared_experts)\.gate_up_proj",
    "encode_halves": True,
}

LAYOUTS = {
    "bf16": Layout(),
    "nvidia": Layout(encoder=nvidia_encoder, settings=listed_settings),
    "nvidia-fused": Layout(encoder=nvidia_encoder, settings=listed_settings, minimax_names=False, fused=""),
    "m3.1": Layout(
        text=m3_text(sparse=(1, 1, 1)) | {"rope_theta": 1e7},
        encoder=lambda module: packed_nvfp4 if is_expert(module) else nvidia_encoder(module),
        settings=functools.partial(mxfp8_settings, moe_quant_algo="NVFP4", group_size=16),
    ),
    "brandonmusic": Layout(**BRANDONMUSIC),
    "brandonmusic-kv-scales": Layout(**BRANDONMUSIC, cache_scales=True),
    "mixed": Layout(encoder=mixed_encoder, settings=listed_settings, encode_halves=True),
    # The real budget of 16 blocks in a model narrow enough for many long prompts.
    "narrow": Layout(text=m3_text(heads=4, kv_heads=2, head_dim=64, hidden=64, top_blocks=16, moe=(0, 1))),
}

DENSE = {"vocab_size": VOCABULARY, "hidden_size": 192, "intermediate_size": 224, "num_hidden_layers": 2}
LLAMA3_SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# These are written by transformers itself.
SAVED_CONFIGS = {
    "llama3": lambda: transformers.LlamaConfig(
        **DENSE,
        num_attention_heads=3,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "llama3", "original_max_position_embeddings": 256} | LLAMA3_SCALING,
    ),
    "llama-linear": lambda: transformers.LlamaConfig(
        **DENSE, num_attention_heads=2, head_dim=128, rope_parameters={"rope_type": "linear", "factor": 4.0}
    ),
    "qwen3": lambda: transformers.Qwen3Config(**DENSE, num_attention_heads=4, num_key_value_heads=2, rope_theta=1e6),
    "m3-text-resaved": lambda: transformers.MiniMaxM3VLTextConfig(**m3_text(top_blocks=4, local_blocks=2)),
}


def random_model(config, seed):
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    random = torch.Generator().manual_seed(seed)
    norm_offset = 1 if config.model_type.startswith("minimax") else 0
    # With these gains a few percent of gate and up values pass the clamp at 7.
    gains = {"gate_proj": 3, "up_proj": 3, "down_proj": 0.04, "lm_head": 3, "mlp.gate.": 1.5}
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=random)
        if name.endswith("bias"):
            values *= 0.15
        elif tensor.ndim == 1:
            values = values / 4 + (1.4 if "self_attn" in name else 1) - norm_offset
        elif "embed_tokens" not in name or config.tie_word_embeddings:
            # Each run of 16 columns has its own size, so that a misplaced block scale shows.
            sizes = (0.4 * torch.randn(values[..., ::16].shape, generator=random) - 0.16).exp()
            gain = next((gain for part, gain in gains.items() if part in name), 1)
            values *= sizes.repeat_interleave(16, -1) * gain * tensor.shape[-1] ** -0.5
        tensor.copy_(values.bfloat16())
    return model.eval()


def halves(module, weight):
    names = (module.replace("gate_up", half) for half in ("gate", "up"))
    return zip(names, weight.chunk(2) if weight.ndim == 2 else (weight, weight), strict=True)


def matrices(model):
    """Views of the model's matrices by module, with the stacks of experts taken apart."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 3:
            yield from ((name.replace("experts.", f"experts.{e}."), matrix) for e, matrix in enumerate(tensor))
        elif tensor.ndim == 2 and not name.endswith("mlp.gate.weight"):
            yield name.removesuffix(".weight"), tensor


def encode(model, layout):
    """Rounds the model's matrices in place, and yields (module, suffix, tensor) for what is stored."""
    for whole, matrix in matrices(model):
        split = whole.endswith("gate_up_proj") and not re.search(layout.fused, whole)
        for module, weight in halves(whole, matrix) if split and layout.encode_halves else [(whole, matrix)]:
            tensors, values = layout.encoder(module)(weight)
            weight.copy_(values)
            for suffix, tensor in tensors.items():
                parts = halves(module, tensor) if split and not layout.encode_halves else [(module, tensor)]
                yield from ((name, suffix, part) for name, part in parts)


def outgrow_fp8(model):
    """Makes keys and values too large for E4M3 without changing the model's function, and returns scales that fit."""
    scales = {}
    for name, attention in model.named_modules():
        if name.endswith("self_attn"):
            attention.k_norm.weight.data.add_(1).mul_(512).sub_(1)
            attention.q_norm.weight.data.add_(1).div_(512).sub_(1)
            attention.v_proj.weight.data.mul_(4096)
            attention.o_proj.weight.data.div_(4096)
            scales |= {f"{name}.k_proj.k_scale": torch.tensor(9.0), f"{name}.v_proj.v_scale": torch.tensor([70.0])}
    return scales


def published_name(name, minimax_names):
    if not minimax_names:
        return re.sub(r"^model\.", "model.language_model.", name)
    if is_expert(name):
        name = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
    name = re.sub(r"mlp\.(?=experts|shared_experts|gate\.)", "block_sparse_moe.", name)
    return "language_model." + name.replace("gate.e_score", "e_score").replace("indexer.", "index_")


def write_shards(folder, tensors):
    """Deals the tensors out in turn, so that a weight and its scales are in different files."""
    files = {name: f"model-{i % SHARDS + 1:05}-of-{SHARDS:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous().clone() for name in files if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def write_m3(folder, layout, seed):
    model = random_model(transformers.MiniMaxM3VLTextConfig(**copy.deepcopy(layout.text)), seed)
    tensors = outgrow_fp8(model) if layout.cache_scales else {}
    for name, tensor in model.state_dict().items():
        if "mlp.gate." in name:
            tensors[name] = tensor if layout.minimax_names else tensor.bfloat16()
        elif tensor.ndim == 1:
            tensors[name] = tensor if layout.cache_scales else tensor.half() if "q_norm" in name else tensor.bfloat16()
            tensor.copy_(tensors[name])
    algorithms = {}
    for module, suffix, tensor in encode(model, layout):
        tensors[f"{module}.{suffix}"] = tensor
        if suffix in ("weight", "weight_packed"):
            algorithm = {torch.float8_e4m3fn: "MXFP8", torch.uint8: "NVFP4"}.get(tensor.dtype)
            algorithms[published_name(module, layout.minimax_names)] = algorithm
    stored = {published_name(name, layout.minimax_names): tensor for name, tensor in tensors.items()}

    # Nothing about these suits the text model, and none of them may matter.
    stored["vision_tower.vision_model.embeddings.patch_embedding.weight"] = torch.zeros(7, 3, 2, 5, 5).double()
    stored["model.multi_modal_projector.linear_1.bias"] = torch.zeros(13, dtype=torch.int8)
    stored["language_model.model.mtp.layers.0.eh_proj.weight"] = torch.zeros(3, 0)
    config = {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "text_config": layout.text if layout.minimax_names else model.config.to_dict(),
        "vision_config": {"hidden_size": 7, "num_attention_heads": 5, "attention_bias": True},
        "quantization_config": layout.settings and layout.settings(algorithms),
    }
    write_shards(folder, stored)
    (folder / "config.json").write_text(json.dumps(config, default=str))
    return model


def write_miniature(folder, name, seed):
    """Writes the checkpoint `name` of LAYOUTS or SAVED_CONFIGS, and returns its float32 model."""
    if name in LAYOUTS:
        return write_m3(folder, LAYOUTS[name], seed)
    model = random_model(SAVED_CONFIGS[name](), seed)
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    return model
