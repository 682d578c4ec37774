#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "plait/generate/checkpoint/config.h"
#include "plait/generate/models/network.h"

namespace plait {

/// Builds a network from config.json and the tensors. It runs twice: to check and measure, and then to load.
using Describe = Network(const Json& config, Weights& weights);

Describe describe_bart, describe_bloom, describe_codegen, describe_deepseek_v2, describe_deepseek_v3, describe_falcon,
    describe_gemma, describe_gemma2, describe_gemma3, describe_gemma4, describe_gemma4_unified, describe_glm4,
    describe_glm4_moe_lite, describe_gpt2, describe_gpt_neox, describe_gpt_oss, describe_gptj, describe_granite,
    describe_granite_moe, describe_lfm2, describe_lfm2_moe, describe_llama, describe_m2m_100, describe_marian,
    describe_mbart, describe_ministral3, describe_mistral, describe_mixtral, describe_mt5, describe_olmo2,
    describe_olmo3, describe_olmoe, describe_opt, describe_pegasus, describe_phi, describe_phi3, describe_qwen2,
    describe_qwen2_5_vl, describe_qwen2_moe, describe_qwen3, describe_qwen3_5, describe_qwen3_5_moe, describe_qwen3_moe,
    describe_qwen3_next, describe_qwen3_vl, describe_qwen3_vl_moe, describe_smollm3, describe_starcoder2, describe_t5,
    describe_transformer_base, describe_umt5, describe_unified_transformer, describe_unimo;
Describe describe_qwen3_5_mtp, describe_qwen3_5_moe_mtp, describe_qwen3_next_mtp;

struct Family {
  std::string_view model_type;
  Describe* describe;
  Describe* describe_mtp = nullptr;  // Its head for multi-token prediction.
};

inline constexpr std::array kFamilies{
    Family{"bart", describe_bart},
    Family{"bloom", describe_bloom},
    Family{"codegen", describe_codegen},
    Family{"deepseek_v2", describe_deepseek_v2},
    Family{"deepseek_v3", describe_deepseek_v3},
    Family{"falcon", describe_falcon},
    Family{"gemma", describe_gemma},
    Family{"gemma2", describe_gemma2},
    Family{"gemma3_text", describe_gemma3},
    Family{"gemma4_text", describe_gemma4},
    Family{"gemma4_unified_text", describe_gemma4_unified},
    Family{"glm4", describe_glm4},
    Family{"glm4_moe_lite", describe_glm4_moe_lite},
    Family{"gpt2", describe_gpt2},
    Family{"gpt_neox", describe_gpt_neox},
    Family{"gpt_oss", describe_gpt_oss},
    Family{"gptj", describe_gptj},
    Family{"granite", describe_granite},
    Family{"granitemoe", describe_granite_moe},
    Family{"lfm2", describe_lfm2},
    Family{"lfm2_moe", describe_lfm2_moe},
    Family{"llama", describe_llama},
    Family{"m2m_100", describe_m2m_100},
    Family{"marian", describe_marian},
    Family{"mbart", describe_mbart},
    Family{"ministral3", describe_ministral3},
    Family{"mistral", describe_mistral},
    Family{"mixtral", describe_mixtral},
    Family{"mt5", describe_mt5},
    Family{"olmo2", describe_olmo2},
    Family{"olmo3", describe_olmo3},
    Family{"olmoe", describe_olmoe},
    Family{"opt", describe_opt},
    Family{"pegasus", describe_pegasus},
    Family{"phi", describe_phi},
    Family{"phi3", describe_phi3},
    Family{"qwen2", describe_qwen2},
    Family{"qwen2_5_vl_text", describe_qwen2_5_vl},
    Family{"qwen2_moe", describe_qwen2_moe},
    Family{"qwen3", describe_qwen3},
    Family{"qwen3_5_moe_text", describe_qwen3_5_moe, describe_qwen3_5_moe_mtp},
    Family{"qwen3_5_text", describe_qwen3_5, describe_qwen3_5_mtp},
    Family{"qwen3_moe", describe_qwen3_moe},
    Family{"qwen3_next", describe_qwen3_next, describe_qwen3_next_mtp},
    Family{"qwen3_vl_moe_text", describe_qwen3_vl_moe},
    Family{"qwen3_vl_text", describe_qwen3_vl},
    Family{"smollm3", describe_smollm3},
    Family{"starcoder2", describe_starcoder2},
    Family{"t5", describe_t5},
    Family{"transformer", describe_transformer_base},
    Family{"umt5", describe_umt5},
    Family{"unified_transformer", describe_unified_transformer},
    Family{"unimo", describe_unimo},
};

/// A model that also takes images or sound. Only the text model inside it is loaded.
struct MultimodalFamily {
  std::string_view model_type;
  std::string_view text_type;
  bool ties_embeddings;  // By default.
};

inline constexpr std::array kMultimodalFamilies{
    MultimodalFamily{"gemma3", "gemma3_text", true},
    MultimodalFamily{"gemma4", "gemma4_text", true},
    MultimodalFamily{"gemma4_unified", "gemma4_unified_text", true},
    MultimodalFamily{"mistral3", "mistral", true},
    MultimodalFamily{"qwen2_5_vl", "qwen2_5_vl_text", false},
    MultimodalFamily{"qwen3_5", "qwen3_5_text", false},
    MultimodalFamily{"qwen3_5_moe", "qwen3_5_moe_text", false},
    MultimodalFamily{"qwen3_vl", "qwen3_vl_text", false},
    MultimodalFamily{"qwen3_vl_moe", "qwen3_vl_moe_text", false},
};

/// In alphabetical order.
std::vector<std::string_view> supported_model_types();

struct TextModel {
  Family family;
  Json config;
};

/// What a config.json describes. Throws if there is no such family, or if the checkpoint does not generate text.
TextModel find_text_model(const Json& config);

}  // namespace plait
