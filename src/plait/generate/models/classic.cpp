#include "plait/generate/models/classic.h"

#include <cmath>

#include "plait/core/integers.h"

namespace plait {

ClassicNames paddle_names(bool with_cross_attention) {
  return {.attention_norm = "norm1",
          .cross_attention = with_cross_attention ? "cross_attn" : "",
          .cross_attention_norm = "norm2",
          .up = "linear1",
          .down = "linear2",
          .feed_forward_norm = with_cross_attention ? "norm3" : "norm2"};
}

void load_classic_layers(Stack& stack, Weights& weights, const std::string& start, const ClassicSizes& sizes,
                         const ClassicNames& names) {
  split_into_heads(stack, sizes.heads);
  const int64_t width = stack.width;
  const auto norm = [&](const std::string& name) { return load_layer_norm(weights, name, width); };
  const auto linear = [&](std::initializer_list<Weights::Part> parts, int64_t inputs) {
    return weights.linear(parts, inputs, Weights::Bias::yes);
  };
  const auto self_attention = [&](const std::string& name) {
    return SelfAttention{
        .qkv = linear({{name + ".q_proj", width}, {name + ".k_proj", width}, {name + ".v_proj", width}}, width),
        .scale = 1 / std::sqrt(static_cast<float>(stack.head_dim)),
        .out = linear({{name + ".out_proj", width}}, width)};
  };
  const auto cross_attention = [&](const std::string& layer) -> std::optional<CrossAttention> {
    if (names.cross_attention.empty()) return std::nullopt;
    const std::string name = layer + names.cross_attention;
    return CrossAttention{.norm = norm(layer + names.cross_attention_norm),
                          .query = linear({{name + ".q_proj", width}}, width),
                          .key_value = linear({{name + ".k_proj", width}, {name + ".v_proj", width}}, width),
                          .out = linear({{name + ".out_proj", width}}, width)};
  };

  for (int64_t index = 0; index < sizes.layers; ++index) {
    const std::string layer = concat(start, index, '.');
    stack.layers.push_back({.attention_norm = norm(layer + names.attention_norm),
                            .attention = self_attention(layer + "self_attn"),
                            .cross_attention = cross_attention(layer),
                            .feed_forward_norm = norm(layer + names.feed_forward_norm),
                            .feed_forward = {.up = linear({{layer + names.up, sizes.inner}}, width),
                                             .activation = sizes.activation,
                                             .down = linear({{layer + names.down, width}}, sizes.inner)}});
  }
  weights.require_all_used(start);
}

PackedMatrix sinusoids(const Stack& stack, Weights& weights, double span) {
  const int64_t sines = ceil_div(stack.width, 2);
  std::vector<double> periods(sines);
  for (int64_t i = 0; i < sines; ++i) periods[i] = std::pow(10000.0, static_cast<double>(i) / span);
  return weights.computed_table(stack.max_positions, stack.width, [&](int64_t position, int64_t channel) {
    const double angle = static_cast<double>(position) / periods[channel % sines];
    return static_cast<float>(channel < sines ? std::sin(angle) : std::cos(angle));
  });
}

}  // namespace plait
