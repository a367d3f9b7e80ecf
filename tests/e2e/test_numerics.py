"""Whole-model numerics: cache types, batches, fused weights and values that are not finite."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from miniatures import INDEX
from oracle import (
    ROUNDED,
    WITHOUT_FP8,
    assert_same,
    complete,
    complete_in_one_request,
    complete_together,
    greedy_request,
    miniature,
    random_prompt,
    serve_tokens,
)
from safetensors.torch import load_file, save_file

DEVICES = ["reference", "cpu"]


def cache_options(kv, index):
    return "--kv-cache-dtype", kv, "--attention-config", json.dumps({"indexer_kv_dtype": index})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kv", "index"), [("auto", "auto"), ("bf16", "bf16"), ("bf16", "fp8"), ("fp8", "bf16"), ("fp8", "fp8")]
)
def test_every_cache_type_is_accurate_on_both_sides_of_the_block_budget(device, kv, index, record_property):
    oracle = miniature("narrow")
    with serve_tokens(oracle.folder, *cache_options(kv, index), device=device) as server:
        for length in (2047, 2049, 4096):
            reply = complete(server, random_prompt(length))
            error = oracle.mean_error([reply])
            record_property(f"mean_error_{length}", error)
            assert error <= (ROUNDED if "fp8" in (kv, index) else WITHOUT_FP8), length
            if (device, kv) == ("reference", "auto"):
                assert_same([reply], [oracle.greedy(reply.prompt)])


@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_cache_uses_the_scales_of_the_checkpoint(device, record_property):
    oracle = miniature("brandonmusic-kv-scales")
    with serve_tokens(oracle.folder, "--kv-cache-dtype", "fp8", device=device) as server:
        error = oracle.mean_error([complete(server, random_prompt(length)) for length in (5, 121, 379)])
    record_property("mean_error", error)
    assert error <= ROUNDED


@pytest.mark.parametrize("device", DEVICES)
def test_split_and_fused_weights_give_the_same_logits(device):
    replies = []
    for name in ("nvidia", "nvidia-fused"):
        with serve_tokens(miniature(name).folder, device=device) as server:
            replies.append(complete(server, random_prompt(121)))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [(1, 3, 4), (16,)])
def test_long_rows_of_unequal_length_agree_with_the_same_rows_alone(device, sizes):
    oracle = miniature("narrow")
    prompts = [random_prompt(2049 + 19 * row) for row in range(max(sizes))]
    # One step takes all the prompts, so that the rows then decode side by side.
    with serve_tokens(oracle.folder, "--max-num-batched-tokens", sum(map(len, prompts)), device=device) as server:
        batches = [complete_in_one_request(server, prompts[:size]) for size in sizes]
        if device == "reference":
            alone = [complete(server, prompt) for prompt in prompts]
            assert batches == [alone[:size] for size in sizes]
        else:
            errors = [oracle.mean_error([reply]) for batch in batches for reply in batch]
            assert max(errors) <= ROUNDED and sum(errors) / len(errors) <= WITHOUT_FP8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [4, 8], ids=["kv-heads", "query-heads"])
def test_steps_with_as_many_rows_as_heads(device, rows):
    oracle = miniature("nvidia")
    with serve_tokens(oracle.folder, "--max-num-batched-tokens", rows, "--max-num-seqs", rows, device=device) as server:
        replies = [complete(server, random_prompt(400))]
        replies += complete_in_one_request(server, [random_prompt(1, seed) for seed in range(rows)])
    if device == "reference":
        assert_same(replies, [oracle.greedy(reply.prompt) for reply in replies])
    assert max(oracle.mean_error(part) for part in (replies[:1], replies[1:])) <= ROUNDED


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_fails_only_its_request(tmp_path, device, cache, poison):
    folder = shutil.copytree(miniature("nvidia").folder, tmp_path / "model")
    name = "language_model.model.embed_tokens.weight"
    shard = folder / json.loads((folder / INDEX).read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    tensors[name][0, 3] = poison
    save_file(tensors, shard)

    prompts = [random_prompt(length) for length in (5, 121)]
    poisoned = greedy_request([*random_prompt(60), 0, *random_prompt(400)])
    with serve_tokens(folder, *cache_options(cache, cache), device=device) as server, ThreadPoolExecutor() as pool:
        before = [complete(server, prompt) for prompt in prompts]
        assert all(0 not in reply.tokens for reply in before)
        failing = pool.submit(server.http.post, "/v1/completions", json=poisoned)
        beside = complete_together(server, prompts)
        assert failing.result().status_code == 500
        assert "finite" in failing.result().json()["error"]["message"]

        stream = server.http.post("/v1/completions", json=poisoned | {"stream": True}).text
        assert '"error"' in stream and '"token_ids"' not in stream

        # These get the pages that the failed requests filled.
        assert [complete(server, prompt) for prompt in prompts] == before
        assert server.http.get("/health").status_code == 200
    if device == "reference":
        assert beside == before
    assert miniature("nvidia").mean_error(beside) <= ROUNDED


@pytest.mark.parametrize("device", DEVICES)
def test_dummy_weights_stay_healthy_through_sixty_layers(tmp_path, device):
    config = json.loads((miniature("narrow").folder / "config.json").read_text())
    schedule = [0] * 3 + [1] * 57
    config["text_config"] |= {"num_hidden_layers": 60, "moe_layer_freq": schedule}
    config["text_config"]["sparse_attention_config"] = {"sparse_attention_freq": schedule, "sparse_topk_blocks": 16}
    config["quantization_config"] = {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with serve_tokens(tmp_path, "--load-format", "dummy", device=device) as server:
        replies = [complete(server, random_prompt(20, seed), 1) for seed in range(16)]
    # A residual stream that had lost its input would give every prompt the same token, and one that had blown up or
    # died would give certainty or a flat distribution.
    assert len({reply.tokens[0] for reply in replies}) > 8
    assert all(-4 < max(reply.tops[0].values()) < -0.01 for reply in replies)
