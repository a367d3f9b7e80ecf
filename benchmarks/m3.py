"""The shapes of MiniMax-M3, and what a step must read and compute, from a text config."""

from typing import Any

Json = dict[str, Any]

DENSE_LAYERS, ACTIVE, CONTEXT = 1, 4, 1 << 20
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, DENSE_WIDTH, EXPERT_WIDTH = 6144, 64, 4, 128, 12288, 3072
TOP_BLOCKS, BLOCK, ROTARY_DIM, ROPE_THETA, EPSILON = 16, 128, 64, 5e6, 1e-6

# Bytes for each weight, with its share of a block's scale.
BF16, MXFP8, NVFP4 = 2, 1 + 1 / 32, 1 / 2 + 1 / 16


def text_config(layers: int, experts: int, vocabulary: int, dense_layers: int = DENSE_LAYERS) -> Json:
    is_sparse = [int(i >= dense_layers) for i in range(layers)]
    sparse = dict(
        use_sparse_attention=True, sparse_attention_freq=is_sparse, sparse_disable_index_value=is_sparse,
        sparse_num_index_heads=KV_HEADS, sparse_index_dim=HEAD_DIM, sparse_score_type="max",
        sparse_topk_blocks=TOP_BLOCKS, sparse_block_size=BLOCK, sparse_init_block=0, sparse_local_block=1,
    )  # fmt: skip
    return dict(
        num_hidden_layers=layers, hidden_size=HIDDEN, vocab_size=vocabulary, max_position_embeddings=CONTEXT,
        tie_word_embeddings=False, use_gemma_norm=True, rms_norm_eps=EPSILON,
        num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, head_dim=HEAD_DIM, sparse_attention_config=sparse,
        use_qk_norm=True, qk_norm_type="per_head", rope_theta=ROPE_THETA, rotary_dim=ROTARY_DIM,
        partial_rotary_factor=ROTARY_DIM / HEAD_DIM, hidden_act="swigluoai", swiglu_alpha=1.702, swiglu_limit=7.0,
        dense_intermediate_size=DENSE_WIDTH, intermediate_size=EXPERT_WIDTH, shared_intermediate_size=EXPERT_WIDTH,
        moe_layer_freq=is_sparse, num_local_experts=experts, num_experts_per_tok=ACTIVE, n_shared_experts=1,
        scoring_func="sigmoid", use_routing_bias=True, routed_scaling_factor=2.0,
    )  # fmt: skip


def checkpoint_config(text: Json, quantization: Json) -> Json:
    return dict(
        architectures=["MiniMaxM3SparseForConditionalGeneration"],
        model_type="minimax_m3_vl",
        text_config=text,
        quantization_config=quantization,
    )


class Costs:
    """For a config whose sparse layers are also its routed ones, in the formats of nvidia/MiniMax-M3-NVFP4."""

    def __init__(self, text: Json, kv_bytes: int, index_bytes: int = BF16) -> None:
        sparse, hidden, dim = text["sparse_attention_config"], int(text["hidden_size"]), int(text["head_dim"])
        self.layers = [bool(is_sparse) for is_sparse in sparse["sparse_attention_freq"]]
        self.experts, self.active = int(text["num_local_experts"]), int(text["num_experts_per_tok"])
        self.top_blocks = int(sparse["sparse_topk_blocks"])
        self.query_width = dim * int(text["num_attention_heads"])
        self.key_width = dim * int(text["num_key_value_heads"])  # the index queries are as wide
        self.token_kv_bytes, self.token_index_bytes = 2 * self.key_width * kv_bytes, dim * index_bytes

        # Counts of weights, by whether the layer is sparse.
        attention = 2 * hidden * (self.query_width + self.key_width)
        self.mxfp8_weights = {
            False: attention + 3 * hidden * int(text["dense_intermediate_size"]),
            True: attention + hidden * (self.key_width + dim + 3 * int(text["shared_intermediate_size"])),
        }
        self.storing_weights = {False: 2 * hidden * self.key_width, True: hidden * (2 * self.key_width + dim)}
        self.expert_weights = 3 * hidden * int(text["intermediate_size"])
        self.router_weights = hidden * self.experts
        self.head_weights = hidden * int(text["vocab_size"])

    def distinct_experts(self, streams: int) -> float:
        """The mean for one layer, if rows choose evenly and independently. Exact for one stream."""
        return self.experts * (1 - (1 - self.active / self.experts) ** streams)

    def weight_bytes(self, experts: float) -> float:
        """With so many routed experts in each layer, and without the embedding."""
        routed = experts * self.expert_weights * NVFP4 + 4 * self.router_weights
        return self.head_weights * BF16 + sum(self.mxfp8_weights[s] * MXFP8 + s * routed for s in self.layers)

    def cache_bytes(self, tokens: int) -> int:
        return tokens * sum(self.token_kv_bytes + sparse * self.token_index_bytes for sparse in self.layers)

    def attended(self, position: int, sparse: bool) -> int:
        skipped = max(0, position // BLOCK + 1 - self.top_blocks) * BLOCK
        return position + 1 - sparse * skipped

    def scanned(self, position: int, sparse: bool) -> int:
        """No index key is needed while every block is chosen."""
        return position // BLOCK * BLOCK if sparse and position // BLOCK >= self.top_blocks else 0

    def cache_bytes_read(self, position: int) -> int:
        return sum(
            self.attended(position, s) * self.token_kv_bytes + self.scanned(position, s) * self.token_index_bytes
            for s in self.layers
        )

    def step_bytes(self, streams: int, position: int) -> float:
        return self.weight_bytes(self.distinct_experts(streams)) + streams * self.cache_bytes_read(position)

    def row_flops(self, position: int, sparse: bool) -> int:
        weights = self.mxfp8_weights[sparse] + sparse * (self.active * self.expert_weights + self.router_weights)
        attention = 2 * self.query_width * self.attended(position, sparse)
        return 2 * (weights + attention + self.key_width * self.scanned(position, sparse))

    def prefill_flops(self, tokens: int) -> int:
        """The last layer needs only the keys and values of all but the last token, and the head only that token."""
        *whole, last = self.layers
        flops = sum(whole.count(s) * sum(self.row_flops(at, s) for at in range(tokens)) for s in set(whole))
        flops += 2 * (tokens - 1) * self.storing_weights[last] + self.row_flops(tokens - 1, last)
        return flops + 2 * self.head_weights
