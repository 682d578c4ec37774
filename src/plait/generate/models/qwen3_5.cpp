// Qwen3-Next, and Qwen3.5 and its successors. Most layers have a gated delta rule in place of attention.

#include "plait/generate/layers/delta_net.h"
#include "plait/generate/models/families.h"
#include "plait/generate/models/qwen.h"

namespace plait {
namespace {

enum class QwenPart : bool { model, mtp_head };

Network describe_hybrid_qwen(const Json& given, Weights& weights, QwenPart part,
                             FunctionRef<void(const DecoderLayer&)> add_feed_forward) {
  const Json config = given.with_defaults(R"({"num_key_value_heads": 2, "head_dim": 256, "num_experts_per_tok": 8,
      "max_position_embeddings": 32768, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})");
  const Heads heads = read_heads(config);
  const RopeFrequencies rope =
      load_rope(weights, config, single_rope(config, 1e4, /*default_share=*/0.25), heads.head_dim);
  const LayerRule is_linear =
      layers_of_type(config, "linear_attention", all_but_every(read_size(config["full_attention_interval"], 4)));
  const auto describe = part == QwenPart::model ? describe_decoder : describe_mtp;
  return describe(config, weights, {.load_norm = load_zero_centred_rms_norm}, [&](const DecoderLayer& layer) {
    if (part == QwenPart::model && is_linear(layer.index)) {
      layer.add("input_layernorm", DeltaNet{.width = heads.width,
                                            .key_heads = read_size(config["linear_num_key_heads"], 16),
                                            .value_heads = read_size(config["linear_num_value_heads"], 32),
                                            .key_dim = read_size(config["linear_key_head_dim"], 128),
                                            .value_dim = read_size(config["linear_value_head_dim"], 128),
                                            .taps = read_size(config["linear_conv_kernel_dim"], 4),
                                            .activation = read_activation(config["hidden_act"], "silu"),
                                            .epsilon = layer.epsilon(),
                                            .name = layer.name + "linear_attn."});
    } else {
      Attention attention =
          with_head_norms(layer.attention(heads, rope, config["attention_bias"].value_or(false)), layer);
      attention.gated = true;
      layer.add("input_layernorm", attention);
    }
    add_feed_forward(layer);
  });
}

Network dense_qwen3_5(const Json& config, Weights& weights, QwenPart part) {
  return describe_hybrid_qwen(config.with_defaults(R"({"num_key_value_heads": 4})"), weights, part,
                              [](const DecoderLayer& layer) { layer.add("post_attention_layernorm", layer.mlp()); });
}

Network sparse_qwen3_5(const Json& config, Weights& weights, QwenPart part) {
  return describe_hybrid_qwen(
      config.with_defaults(R"({"num_experts": 256})"), weights, part,
      [](const DecoderLayer& layer) { add_qwen_mixture(layer, /*renormalise=*/true, /*has_shared_expert=*/true); });
}

Network qwen3_next(const Json& given, Weights& weights, QwenPart part) {
  const Json config = given.with_defaults(R"({"num_experts": 512, "num_experts_per_tok": 10})");
  return describe_hybrid_qwen(config, weights, part, [&](const DecoderLayer& layer) {
    add_qwen_mixture(layer, config["norm_topk_prob"].value_or(true), /*has_shared_expert=*/true);
  });
}

}  // namespace

Network describe_qwen3_5(const Json& config, Weights& weights) {
  return dense_qwen3_5(config, weights, QwenPart::model);
}
Network describe_qwen3_5_mtp(const Json& config, Weights& weights) {
  return dense_qwen3_5(config, weights, QwenPart::mtp_head);
}
Network describe_qwen3_5_moe(const Json& config, Weights& weights) {
  return sparse_qwen3_5(config, weights, QwenPart::model);
}
Network describe_qwen3_5_moe_mtp(const Json& config, Weights& weights) {
  return sparse_qwen3_5(config, weights, QwenPart::mtp_head);
}
Network describe_qwen3_next(const Json& config, Weights& weights) {
  return qwen3_next(config, weights, QwenPart::model);
}
Network describe_qwen3_next_mtp(const Json& config, Weights& weights) {
  return qwen3_next(config, weights, QwenPart::mtp_head);
}

}  // namespace plait
