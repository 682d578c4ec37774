#include "plait/generate/models/decoder.h"

#include "plait/generate/models/vocabulary.h"

namespace plait {

Attention DecoderLayer::attention(const Heads& heads, const std::optional<RopeFrequencies>& rope, bool bias) const {
  if (rope) limit_context(*rope);
  return {.heads = heads,
          .names = AttentionNames::usual(name + "self_attn.", "o_proj"),
          .qkv_bias = bias,
          .rope = rope,
          .out_bias = bias};
}

Mlp DecoderLayer::mlp(Activation activation, int64_t inner, const std::string& part) const {
  return {stack.width, inner, MlpNames::usual(name + part), activation};
}

void DecoderLayer::limit_context(const RopeFrequencies& rope) const {
  stack.max_positions =
      stack.max_positions == 0 ? rope.max_positions : std::min(stack.max_positions, rope.max_positions);
  if (rope.regimes.short_context > 0) stack.regimes = rope.regimes;
}

Network describe_decoder(const Json& config, Weights& weights, const DecoderStyle& style,
                         FunctionRef<void(const DecoderLayer&)> describe_layer) {
  weights.allow_prefix(style.prefix);
  Network network{
      .decoder = {.vocabulary = read_size(config["vocab_size"]), .width = read_size(config["hidden_size"])}};
  Stack& stack = network.decoder;
  for (int64_t index = 0; index < read_size(config["num_hidden_layers"]); ++index) {
    describe_layer({config, weights, style, stack, index, concat(style.layers, index, '.')});
  }
  weights.require_all_used(style.layers);
  if (stack.max_positions == 0) stack.max_positions = read_size(config["max_position_embeddings"]);
  if (!style.final_norm.empty())
    stack.final_norm = DecoderLayer{config, weights, style, stack, 0, ""}.norm(style.final_norm);
  if (style.head_bias) network.head.bias = weights.vocabulary_bias("lm_head.bias", stack.vocabulary);
  load_vocabulary(network, weights, config["tie_word_embeddings"].value_or(false), style.embeddings);
  return network;
}

Network describe_mtp(const Json& config, Weights& weights, const DecoderStyle& style,
                     FunctionRef<void(const DecoderLayer&)> describe_layer) {
  weights.allow_prefix(style.prefix);
  require<CheckpointError>(weights.has("mtp.fc.weight"),
                           "the checkpoint has no MTP head to draft with: it lacks the tensor mtp.fc.weight, or is a "
                           "GGUF file, whose head is not read");
  refuse_if_set(config["mtp_use_dedicated_embeddings"]);
  Network network{
      .decoder = {.vocabulary = read_size(config["vocab_size"]), .width = read_size(config["hidden_size"])}};
  Stack& stack = network.decoder;
  const DecoderLayer head{config, weights, style, stack, 0, "mtp."};
  stack.embeddings.hidden_input = {head.norm("pre_fc_norm_embedding"), head.norm("pre_fc_norm_hidden"),
                                   weights.linear({{"mtp.fc", stack.width}}, 2 * stack.width, Weights::Bias::no)};
  describe_layer({config, weights, style, stack, 0, "mtp.layers.0."});
  weights.require_all_used("mtp.layers.0.");
  stack.final_norm = head.norm("norm");
  return network;
}

Json with_sizes(Json config, std::initializer_list<std::pair<const char*, int64_t>> sizes) {
  for (const auto& [key, size] : sizes) {
    if (!config[key]) config = config.with(key, size);
  }
  return config;
}

Heads read_heads(const Json& config) {
  const int64_t width = read_size(config["hidden_size"]);
  const int64_t queries = read_size(config["num_attention_heads"]);
  return {width, queries, read_size(config["num_key_value_heads"], queries),
          read_size(config["head_dim"], width / queries)};
}

Attention with_head_norms(Attention attention, const DecoderLayer& layer) {
  attention.query_norm = layer.norm("self_attn.q_norm", attention.heads.head_dim);
  if (!attention.shares_cache) attention.key_norm = layer.norm("self_attn.k_norm", attention.heads.head_dim);
  return attention;
}

}  // namespace plait
