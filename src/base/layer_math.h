#pragma once

// The constants of a layer's functions. Configs state them and back ends apply them.
namespace dunlin {

// A cache page holds this many tokens, which is also one block of sparse attention.
constexpr int kPageTokens = 128;

// down(g * sigmoid(alpha * g) * (u + up_offset)), with g = min(gate, limit) and u = clamp(up, -limit, limit).
// SiLU gating has alpha 1, an infinite limit and no offset.
struct GatedActivation {
  float alpha = 1;
  float limit = __builtin_inff();
  float up_offset = 0;
};

// Which blocks a sparse layer attends to. The forced blocks count towards `top_blocks`.
struct BlockSelection {
  int top_blocks = 0;
  int initial_blocks = 0;  // forced, from block 0
  int local_blocks = 1;    // forced, ending with the query's own block; at least 1
};

// The heads of every attention layer. A sparse layer adds an index query for each KV head, and one index key.
struct AttentionShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  // 64 or 128; index heads have the same
};

}  // namespace dunlin
