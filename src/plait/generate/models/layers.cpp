#include "plait/generate/models/layers.h"

#include <cmath>

namespace plait {
namespace {

/// This rank's share of each projection's outputs.
std::array<Weights::Part, 3> head_parts(const Weights& weights, const Stack& stack, const AttentionNames& names) {
  const auto [queries, keys] = weights.shard().of_heads(stack.heads, stack.kv_heads);
  const int64_t query_width = stack.heads * stack.head_dim;
  const int64_t key_width = stack.kv_heads * stack.head_dim;
  std::array<Weights::Part, 3> parts{{{names.query, query_width, queries.times(stack.head_dim)},
                                      {names.key, key_width, keys.times(stack.head_dim)},
                                      {names.value, key_width, keys.times(stack.head_dim)}}};
  for (int64_t index = 0, first = 0; names.query == names.key && index < 3; ++index) {
    parts[index].kept = parts[index].kept + first;
    first += std::exchange(parts[index].outputs, query_width + 2 * key_width);
  }
  return parts;
}

Linear load_out(Weights& weights, const Stack& stack, const std::string& name, Weights::Bias bias) {
  const Portion queries = weights.shard().of_heads(stack.heads, stack.kv_heads).queries;
  return weights.summed_linear({name, stack.width}, stack.heads * stack.head_dim, queries.times(stack.head_dim), bias);
}

}  // namespace

SelfAttention load_self_attention(Weights& weights, const Stack& stack, const AttentionNames& names,
                                  Weights::Bias qkv_bias, Weights::Bias out_bias) {
  const auto [query, key, value] = head_parts(weights, stack, names);
  return {.qkv = weights.linear({query, key, value}, stack.width, qkv_bias),
          .scale = 1 / std::sqrt(static_cast<float>(stack.head_dim)),
          .out = load_out(weights, stack, names.out, out_bias)};
}

CrossAttention load_cross_attention(Weights& weights, const Stack& stack, const AttentionNames& names,
                                    Weights::Bias bias, const Norm& norm) {
  const auto [query, key, value] = head_parts(weights, stack, names);
  return {.norm = norm,
          .query = weights.linear({query}, stack.width, bias),
          .key_value = weights.linear({key, value}, stack.width, bias),
          .out = load_out(weights, stack, names.out, bias)};
}

FeedForward load_feed_forward(Weights& weights, int64_t width, int64_t inner, const FeedForwardNames& names,
                              Activation activation, Weights::Bias bias) {
  const Portion own = weights.shard().of(inner, PackedMatrix::kPackAlignment);
  const Weights::Part up{names.up, inner, own};
  return {.up = names.gate.empty() ? weights.linear({up}, width, bias)
                                   : weights.gated_linear({names.gate, inner, own}, up, width, bias),
          .activation = activation,
          .down = weights.summed_linear({names.down, width}, inner, own, bias)};
}

}  // namespace plait
