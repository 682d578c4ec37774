#include "plait/generate/models/families.h"
#include "plait/generate/models/llama.h"

namespace plait {
namespace {

LlamaVariant qwen(const Json& config) {
  return {.default_positions = 32768,
          .default_kv_heads = 32,
          .windows = Windows(config, config["use_sliding_window"].value_or(false),
                             config["max_window_layers"].value_or<int64_t>(28))};
}

}  // namespace

Network describe_qwen2(const Json& config, Weights& weights) {
  LlamaVariant variant = qwen(config);
  variant.qkv_bias = true;
  return describe_llama_variant(config, weights, variant);
}

Network describe_qwen3(const Json& config, Weights& weights) {
  LlamaVariant variant = qwen(config);
  variant.default_head_dim = 128;
  variant.qkv_bias = variant.out_bias = config["attention_bias"].value_or(false);
  variant.head_norms = true;
  return describe_llama_variant(config, weights, variant);
}

}  // namespace plait
