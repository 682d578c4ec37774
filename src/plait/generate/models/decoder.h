#pragma once

#include <optional>
#include <vector>

#include "plait/generate/models/weights.h"

namespace plait {

struct Norm {
  TensorView gain;
  TensorView bias;
  bool centred = false;  // LayerNorm rather than RMSNorm.
  float epsilon = 0;
};

struct Rope {
  TensorView frequencies;
  float magnitude = 1;
};

struct SelfAttention {
  Linear qkv;
  std::optional<Norm> query_norm;  // Over each head, before RoPE.
  std::optional<Norm> key_norm;
  float scale = 1;
  int64_t window = 0;
  Linear out;
};

struct FeedForward {
  Linear up;
  Activation activation = Activation::none;
  Linear down;
};

/// x += attention(norm(x)); x += feed_forward(norm(x))
struct DecoderLayer {
  Norm attention_norm;
  SelfAttention attention;
  Norm feed_forward_norm;
  FeedForward feed_forward;
};

/// A decoder-only transformer. A family is a function that fills this in from a checkpoint.
struct Decoder {
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  PackedMatrix token_embeddings;
  std::optional<PackedMatrix> position_embeddings;
  std::optional<Rope> rope;
  std::vector<DecoderLayer> layers;
  Norm final_norm;
  PackedMatrix head;
};

}  // namespace plait
