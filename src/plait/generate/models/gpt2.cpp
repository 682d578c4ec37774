#include <cmath>

#include "plait/generate/models/config.h"
#include "plait/generate/models/families.h"

namespace plait {

Decoder describe_gpt2(const Json& config, Weights& weights) {
  const int64_t width = read_size(config["hidden_size"], read_size(config["n_embd"], 768));
  const int64_t heads = read_size(config["num_attention_heads"], read_size(config["n_head"], 12));
  const int64_t layers = read_size(config["num_hidden_layers"], read_size(config["n_layer"], 12));
  const int64_t positions = read_size(config["max_position_embeddings"], read_size(config["n_positions"], 1024));
  const int64_t inner = read_size(config["n_inner"], 4 * width);
  const Activation activation = read_activation(config["activation_function"], "gelu_new");
  const auto epsilon = static_cast<float>(read_positive(config["layer_norm_epsilon"], 1e-5));
  require<CheckpointError>(width % heads == 0, "config.json: n_head, ", heads, ", must divide n_embd, ", width);

  Decoder decoder{.vocabulary = read_size(config["vocab_size"], 50257),
                  .max_positions = positions,
                  .width = width,
                  .heads = heads,
                  .kv_heads = heads,
                  .head_dim = width / heads};
  check_heads(decoder);
  const float scale = config["scale_attn_weights"].value_or(true) ? 1 / std::sqrt(float(decoder.head_dim)) : 1;
  const bool scale_by_depth = config["scale_attn_by_inverse_layer_idx"].value_or(false);
  const auto norm = [&](const std::string& name) {
    return Norm{weights.vector(name + ".weight", width), weights.vector(name + ".bias", width), true, epsilon};
  };

  weights.allow_prefix("transformer.");
  for (int64_t index = 0; index < layers; ++index) {
    const std::string layer = concat("h.", index, '.');
    weights.ignore(layer + "attn.bias");  // The causal mask.
    decoder.layers.push_back({
        .attention_norm = norm(layer + "ln_1"),
        .attention = {.qkv = weights.transposed_linear({layer + "attn.c_attn", 3 * width}, width),
                      .scale = scale_by_depth ? scale / static_cast<float>(index + 1) : scale,
                      .out = weights.transposed_linear({layer + "attn.c_proj", width}, width)},
        .feed_forward_norm = norm(layer + "ln_2"),
        .feed_forward = {.up = weights.transposed_linear({layer + "mlp.c_fc", inner}, width),
                         .activation = activation,
                         .down = weights.transposed_linear({layer + "mlp.c_proj", width}, inner)},
    });
  }
  weights.require_all_used("h.");
  decoder.final_norm = norm("ln_f");
  decoder.position_embeddings = weights.position_table({"wpe", positions}, width);
  load_vocabulary(decoder, weights, "wte", config["tie_word_embeddings"].value_or(true));
  return decoder;
}

}  // namespace plait
