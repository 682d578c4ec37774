#pragma once

#include <string_view>
#include <vector>

#include "plait/core/json.h"
#include "plait/generate/models/network.h"

namespace plait {

struct Family {
  std::string_view model_type;
  Network (*describe)(const Json& config, Weights& weights);
};

Network describe_bart(const Json& config, Weights& weights);
Network describe_gpt2(const Json& config, Weights& weights);
Network describe_granite_moe(const Json& config, Weights& weights);
Network describe_llama(const Json& config, Weights& weights);
Network describe_marian(const Json& config, Weights& weights);
Network describe_mbart(const Json& config, Weights& weights);
Network describe_mistral(const Json& config, Weights& weights);
Network describe_mixtral(const Json& config, Weights& weights);
Network describe_olmoe(const Json& config, Weights& weights);
Network describe_qwen2(const Json& config, Weights& weights);
Network describe_qwen3(const Json& config, Weights& weights);
Network describe_qwen3_moe(const Json& config, Weights& weights);
Network describe_t5(const Json& config, Weights& weights);
Network describe_transformer_base(const Json& config, Weights& weights);
Network describe_unified_transformer(const Json& config, Weights& weights);
Network describe_unimo(const Json& config, Weights& weights);

std::vector<std::string_view> supported_model_types();

/// The family of a config.json. Throws if there is none, or if the checkpoint is not a plain language model.
const Family& find_family(const Json& config);

}  // namespace plait
