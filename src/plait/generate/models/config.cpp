#include "plait/generate/models/config.h"

#include <cmath>
#include <map>

#include "plait/core/check.h"

namespace plait {

int64_t read_size(const Json& value, std::optional<int64_t> fallback) {
  constexpr int64_t kLargest = int64_t{1} << 30;
  if (!value && fallback) return *fallback;
  const auto size = value.as<int64_t>();
  value.expect(1 <= size && size <= kLargest, "from 1 to ", kLargest);
  return size;
}

double read_positive(const Json& value, std::optional<double> fallback) {
  if (!value && fallback) return *fallback;
  const auto number = value.as<double>();
  value.expect(number > 0, "above 0");
  return number;
}

Activation read_activation(const Json& value, const std::string& fallback) {
  const std::map<std::string, Activation> by_name{
      {"gelu", Activation::gelu},
      {"gelu_fast", Activation::gelu_tanh},
      {"gelu_new", Activation::gelu_tanh},
      {"gelu_pytorch_tanh", Activation::gelu_tanh},
      {"quick_gelu", Activation::fast_gelu},
      {"relu", Activation::relu},
      {"silu", Activation::silu},
      {"swish", Activation::silu},
  };
  const auto found = by_name.find(value.value_or(fallback));
  std::vector<std::string> names;
  names.reserve(by_name.size());
  for (const auto& entry : by_name) names.push_back(entry.first);
  value.expect(found != by_name.end(), "one of those implemented (", join(names), ")");
  return found->second;
}

void refuse_if_set(const Json& value) {
  value.expect(!value || value.describe() == "false", "unset, as it is not implemented");
}

void check_heads(const Decoder& decoder) {
  require<CheckpointError>(decoder.heads % decoder.kv_heads == 0, "config.json: the ", decoder.kv_heads,
                           " key-value heads must divide the ", decoder.heads, " attention heads");
  require<CheckpointError>(1 <= decoder.head_dim && decoder.head_dim <= KvPages::kMaxHeadDim,
                           "config.json: a head must have from 1 to ", KvPages::kMaxHeadDim, " channels, got ",
                           decoder.head_dim);
}

void load_vocabulary(Decoder& decoder, Weights& weights, const std::string& embeddings, bool tied) {
  const auto load = [&](const std::string& name) {
    return weights.vocabulary_table({name, decoder.vocabulary}, decoder.width);
  };
  const bool has_head = weights.has("lm_head.weight");
  if (tied && !(has_head && weights.has(embeddings + ".weight"))) {
    decoder.head = decoder.token_embeddings = load(has_head ? "lm_head" : embeddings);
  } else {
    decoder.token_embeddings = load(embeddings);
    decoder.head = load("lm_head");
  }
  weights.require_all_used("lm_head.");
}

Windows::Windows(const Json& config, bool enabled, int64_t first_windowed) : first_windowed_(first_windowed) {
  // Null means no window, but transformers gives one to a config that does not mention it.
  if (enabled) size_ = read_size(config["sliding_window"], config.has("sliding_window") ? 0 : 4096);
  const Json types = config["layer_types"];
  if (!types) return;
  for (const Json& item : types.items()) {
    const auto type = item.as<std::string>();
    item.expect(type == "full_attention" || (type == "sliding_attention" && size_ > 0),
                "full_attention, or with a sliding window in use, sliding_attention");
    windowed_.push_back(type == "sliding_attention");
  }
  types.expect(std::ssize(windowed_) == read_size(config["num_hidden_layers"]), "one entry for each layer");
}

int64_t Windows::operator[](int64_t layer) const {
  return (windowed_.empty() ? layer >= first_windowed_ : windowed_[layer]) ? size_ : 0;
}

}  // namespace plait
