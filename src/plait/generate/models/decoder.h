#pragma once

// What the families without an encoder share. Each gives config.json transformers' defaults, and says what a layer
// holds.

#include <string>

#include "plait/generate/layers/attention.h"
#include "plait/generate/layers/experts.h"
#include "plait/generate/layers/mlp.h"
#include "plait/generate/models/network.h"

namespace plait {

/// A family's norms, and its names where they are not Llama's.
struct DecoderStyle {
  Norm (*load_norm)(Weights&, const std::string& name, int64_t width, float epsilon) = load_rms_norm;
  std::string epsilon = "rms_norm_eps";  // The key in config.json.
  double default_epsilon = 1e-6;
  std::string prefix = "model.";
  std::string layers = "layers.";
  std::string embeddings = "embed_tokens";
  std::string final_norm = "norm";  // Empty if there is none.
  bool head_bias = false;
};

/// One layer, while a family describes it. The names that its methods take are within the layer.
struct DecoderLayer {
  const Json& config;
  Weights& weights;
  const DecoderStyle& style;
  Stack& stack;
  int64_t index;
  std::string name;  // Such as "layers.0.".

  float epsilon() const { return read_factor(config[style.epsilon], style.default_epsilon); }
  Norm norm(const std::string& part, int64_t width) const {
    return style.load_norm(weights, name + part, width, epsilon());
  }
  Norm norm(const std::string& part) const { return norm(part, stack.width); }

  /// Llama's blocks, for a family to adjust.
  Attention attention(const Heads& heads, const std::optional<RopeFrequencies>& rope, bool bias = false) const;
  Mlp mlp(Activation activation, int64_t inner, const std::string& part = "mlp.") const;
  Mlp mlp() const { return mlp(read_activation(config["hidden_act"], "silu"), read_size(config["intermediate_size"])); }
  Experts experts(const Mixture& mixture) const {
    return {stack.width, mixture, ExpertNames::find(weights, name), read_activation(config["hidden_act"], "silu")};
  }

  /// Ends the model's context where this RoPE's does.
  void limit_context(const RopeFrequencies& rope) const;

  /// Adds a block between the norms of these names. An empty name means no norm.
  template <class Description>
  Sublayer& add(const std::string& before, const Description& block, const std::string& after = "") const {
    const auto named = [&](const std::string& part) { return part.empty() ? std::nullopt : std::optional(norm(part)); };
    return stack.sublayers.emplace_back(Sublayer{named(before), load_block(weights, block), named(after)});
  }

  /// Adds two blocks after the norms that Llama has.
  void add_usual(const auto& mixer, const auto& feed_forward) const {
    add("input_layernorm", mixer);
    add("post_attention_layernorm", feed_forward);
  }

  /// x += attention(norm(x)) + mlp(norm(x)). If the attention's norm has no name, the two share one.
  void add_parallel(const std::string& mlp_norm, const Mlp& mlp, const std::string& attention_norm,
                    const Attention& attention) const {
    add(mlp_norm, mlp);
    add(attention_norm, attention).is_parallel = true;
  }
};

Network describe_decoder(const Json& config, Weights& weights, const DecoderStyle& style,
                         FunctionRef<void(const DecoderLayer&)> describe_layer);

/// The first layer for multi-token prediction, under Qwen's names. It lacks the embeddings and the head, which are the
/// model's own.
Network describe_mtp(const Json& config, Weights& weights, const DecoderStyle& style,
                     FunctionRef<void(const DecoderLayer&)> describe_layer);

/// As `Json::with_defaults`, but for sizes that also take their default where config.json has null.
Json with_sizes(Json config, std::initializer_list<std::pair<const char*, int64_t>> sizes);

Heads read_heads(const Json& config);

/// Gives each head's queries and keys the norms q_norm and k_norm.
Attention with_head_norms(Attention attention, const DecoderLayer& layer);

}  // namespace plait
