#pragma once

#include <optional>

#include "plait/generate/models/config.h"

namespace plait {

/// How a family differs from Llama.
struct LlamaVariant {
  // For a config.json that leaves them out, as in transformers:
  int64_t default_positions = 2048;
  std::optional<int64_t> default_kv_heads;
  std::optional<int64_t> default_head_dim;

  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  Windows windows;
};

Network describe_llama_variant(const Json& config, Weights& weights, const LlamaVariant& variant);

}  // namespace plait
