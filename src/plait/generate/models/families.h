#pragma once

#include <string_view>
#include <vector>

#include "plait/core/json.h"
#include "plait/generate/models/decoder.h"

namespace plait {

struct Family {
  std::string_view model_type;
  Decoder (*describe)(const Json& config, Weights& weights);
};

Decoder describe_gpt2(const Json& config, Weights& weights);
Decoder describe_llama(const Json& config, Weights& weights);
Decoder describe_mistral(const Json& config, Weights& weights);
Decoder describe_qwen2(const Json& config, Weights& weights);
Decoder describe_qwen3(const Json& config, Weights& weights);

std::vector<std::string_view> supported_model_types();

/// The family of a config.json. Throws if there is none, or if the checkpoint is not a plain language model.
const Family& find_family(const Json& config);

}  // namespace plait
