#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "plait/generate/cache/context_regimes.h"
#include "plait/generate/layers/block.h"
#include "plait/generate/layers/norm.h"

namespace plait {

/// How a sublayer's output enters the residual stream x. The output is y = block(norm_before(x)).
enum class Residual : uint8_t {
  norm_then_add,  // x += norm_after(y)
  add_then_norm,  // x = norm_after(x + y)
};

/// A norm that is absent changes nothing.
struct Sublayer {
  std::optional<Norm> norm_before;
  std::unique_ptr<Block> block;
  std::optional<Norm> norm_after;
  Residual residual = Residual::norm_then_add;
  /// It reads x as the sublayer before it found it. Without a norm of its own, it takes that one's input.
  bool is_parallel = false;
  TensorView stream_scale{};  // Optional: [1, 1]. At the end, x is multiplied by it.
  /// The index of an earlier sublayer whose state the block reads, in place of keeping any.
  std::optional<size_t> state_owner{};

  std::vector<StatePlace> state{};  // Set by the engine.
};

/// A further input for each layer, side by side: scale·table[token] + norm(projection(x)), for the embeddings x.
struct PerLayerEmbeddings {
  PackedMatrix table;
  float scale = 1;
  Linear projection;
  Norm norm;  // Over each layer's channels.
};

/// For multi-token prediction: x = projection(token_norm(x) beside hidden_norm(h)), for the embeddings x and another
/// pass's hidden states h.
struct HiddenInput {
  Norm token_norm;
  Norm hidden_norm;
  Linear projection;
};

/// x = norm(projection(scale·tokens[token]) + positions[first_position + position] + token_types[type] + roles[role])
struct Embeddings {
  PackedMatrix tokens;
  float scale = 1;
  int32_t padding_id = -1;  // A token whose row counts as zero.
  std::optional<PackedMatrix> positions;
  int32_t first_position = 0;
  std::optional<PackedMatrix> token_types;
  std::optional<PackedMatrix> roles;
  std::optional<Norm> norm;
  std::optional<PerLayerEmbeddings> per_layer;
  std::optional<Linear> projection;
  std::optional<HiddenInput> hidden_input;
};

/// An encoder or a decoder. Its sizes are the whole model's, and its matrices this rank's share.
struct Stack {
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  int64_t width = 0;
  ContextRegimes regimes;

  Embeddings embeddings;
  std::vector<Sublayer> sublayers;  // Of all layers, one after another.
  std::optional<Norm> final_norm;

  int64_t embedding_width() const { return embeddings.projection ? embeddings.projection->weights.inputs : width; }
  void add(Sublayer sublayer) { sublayers.push_back(std::move(sublayer)); }
};

}  // namespace plait
