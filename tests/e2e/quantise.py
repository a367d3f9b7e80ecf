"""The published number formats. Each encoder returns a module's tensors by suffix, and the values they stand for."""

import torch

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
E4M3_MAX = 448


def bf16(weight):
    return {"weight": weight.bfloat16()}, weight.bfloat16().float()


def mxfp8(weight):
    blocks = weight.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / E4M3_MAX).log2().ceil()
    codes = (blocks / exponents.exp2()).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.flatten(1), "weight_scale_inv": (exponents[..., 0] + 127).to(torch.uint8)}
    return tensors, (codes.float() * exponents.exp2()).flatten(1)


def nvfp4(weight, headroom=1.0):
    """As ModelOpt stores it. `headroom` raises the global scale above the least that would do."""
    blocks = weight.unflatten(1, (-1, 16))
    outer = weight.abs().max() * headroom / (6 * E4M3_MAX)
    scales = (blocks.abs().amax(-1, keepdim=True) / (6 * outer)).clamp(2**-9, E4M3_MAX).to(torch.float8_e4m3fn)
    steps = scales.float() * outer
    magnitudes = torch.bucketize(blocks.abs() / steps, (E2M1[1:] + E2M1[:-1]) / 2)
    nibbles = (magnitudes + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
    tensors = {
        "weight": nibbles[:, 0::2] | nibbles[:, 1::2] << 4,
        "weight_scale": scales[..., 0],
        "weight_scale_2": outer,
        "input_scale": torch.tensor(0.03),
    }
    return tensors, (E2M1[magnitudes].copysign(blocks) * steps).flatten(1)


def packed_nvfp4(weight):
    """As compressed-tensors stores it: the global scale divides, and scalars have the shape [1]."""
    modelopt, values = nvfp4(weight)
    tensors = {
        "weight_packed": modelopt["weight"],
        "weight_scale": modelopt["weight_scale"],
        "weight_global_scale": 1 / modelopt["weight_scale_2"].reshape(1),
        "input_global_scale": torch.ones(1),
    }
    return tensors, values
