#include "plait/generate/search/option_names.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "plait/core/check.h"

namespace plait {
namespace {

constexpr std::string_view kNeutralValues = R"({
  "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": null, "guidance_scale": 1.0,
  "exponential_decay_length_penalty": null, "remove_invalid_values": false, "token_healing": false,
  "watermarking_config": null, "max_time": null, "penalty_alpha": 0.0, "dola_layers": null, "num_beam_groups": 1,
  "diversity_penalty": 0.0, "constraints": null, "force_words_ids": null,
  "assistant_early_exit": null, "assistant_ensemble_weight": null, "speculation_type": null, "use_mtp": false
})";

/// transformers keeps it as a float, and so may a call.
constexpr std::string_view kAssistantTokens = "num_assistant_tokens";

/// Options that tune how transformers runs, or concern padding or assistant models.
constexpr auto kWithoutEffect = std::to_array<std::string_view>({
    "pad_token_id",
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "low_memory",
    "prefill_chunk_size",
    "compile_config",
    "disable_compile",
    "continuous_batching_config",
    "is_assistant",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "target_lookbehind",
    "max_matching_ngram_size",
});

/// Options that ask for more than tokens. They are ignored in a checkpoint, where they do not change the tokens, and
/// refused in a call, whose caller expects those outputs.
constexpr auto kExtraOutputs = std::to_array<std::string_view>(
    {"output_scores", "output_logits", "output_attentions", "output_hidden_states", "return_dict_in_generate"});

template <size_t kSize>
bool among(const std::array<std::string_view, kSize>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

template <class T>
void read(const Json& json, T& value) {
  value = json.as<T>();
}

void read(const Json& json, EarlyStopping& value) {
  const std::string text = json.describe();
  json.expect(text == "true" || text == "false" || text == R"("never")", R"(true, false or "never")");
  value = text == "true" ? EarlyStopping::at_once : text == "false" ? EarlyStopping::unlikely : EarlyStopping::never;
}

void read(const Json& json, SequenceBias& value);

template <class T>
void read(const Json& json, std::vector<T>& list) {
  for (const Json& item : json.items()) read(item, list.emplace_back());
}

void read(const Json& json, SequenceBias& value) {
  const std::vector<Json> parts = json.items();
  json.expect(parts.size() == 2, "[token ids, bias]");
  read(parts[0], value.tokens);
  read(parts[1], value.bias);
}

template <class T>
void read_option(const Json& json, T& value) {
  // One id or string may stand for a list of one.
  if constexpr (std::is_same_v<T, TokenIds> || std::is_same_v<T, std::vector<std::string>>) {
    if (!json.is_array()) return read(json, value.emplace_back());
  }
  read(json, value);
}

/// Returns NaN unless `json` is a number.
double number_or_nan(const Json& json) {
  try {
    return json.as<double>();
  } catch (const Error&) {
    return std::numeric_limits<double>::quiet_NaN();
  }
}

/// transformers applies some options only when their value is within a range.
bool is_outside_active_range(std::string_view name, const Json& value) {
  const double number = number_or_nan(value);
  if (name == "typical_p") return number >= 1;
  if (name.ends_with("_cutoff")) return number <= 0 || number >= 1;
  if (name == "penalty_alpha") return number <= 0;
  if (name == "num_beam_groups") return number <= 1;
  return name == "max_time" && number == std::numeric_limits<double>::infinity();
}

template <class T>
void read_from_checkpoint(std::string_view name, const Json& json, T& value) {
  if constexpr (std::is_same_v<T, int64_t>) {
    // transformers only compares lengths, so they may be 512.0 or Infinity.
    constexpr double kEndless = 0x1p60;
    const bool is_length = name.ends_with("_length") || name.ends_with("_new_tokens") || name == kAssistantTokens;
    if (const double number = number_or_nan(json); is_length && !std::isnan(number)) {
      value = static_cast<int64_t>(std::clamp(std::ceil(number), -kEndless, kEndless));
      return;
    }
  } else if constexpr (std::is_same_v<T, int32_t>) {
    // A token may be given for each prompt of a batch.
    if (json.is_array() && json.items().size() == 1) return read(json.items().front(), value);
  }
  read_option(json, value);
}

}  // namespace

ParsedOptions parse_options(const std::vector<std::pair<std::string, Json>>& members, OptionSource source) {
  static const Json kNeutral = Json::parse(kNeutralValues);
  ParsedOptions parsed;
  for (const auto& member : members) {
    const std::string& name = member.first;
    const Json& value = member.second;
    bool known = among(kWithoutEffect, name) || among(kExtraOutputs, name);
    bool skipped = !value;
    for_each_option_of_calls(
        [&](std::string_view option, auto) { skipped |= option == name && source == OptionSource::checkpoint; });
    for_each_option([&](std::string_view option, auto field) {
      if (option != name) return;
      known = true;
      if (skipped) return;
      auto& place = parsed.options.*field;
      if (name == kAssistantTokens) return read_from_checkpoint(name, value, place.emplace());
      if (source == OptionSource::call) return read_option(value, place.emplace());
      try {
        read_from_checkpoint(name, value, place.emplace());
      } catch (const CheckpointError& error) {
        place.reset();
        parsed.unreadable.push_back({name, error.what()});
      }
    });
    if (!kNeutral.has(name)) {
      if (!known) parsed.unknown.push_back(name);
    } else if (!value || value.equals(kNeutral[name]) ||
               (source == OptionSource::checkpoint && is_outside_active_range(name, value))) {
      parsed.options.switched_off.push_back(name);
    } else {
      parsed.unimplemented.push_back({name, value.describe(), kNeutral[name].describe()});
    }
  }
  return parsed;
}

GenerateOptions GenerateOptions::from_json(std::string_view json) {
  const Json object = Json::parse(json);
  ParsedOptions parsed = parse_options(object.members(), OptionSource::call);
  require<InvalidType>(parsed.unknown.empty(), "unknown generation option: ", join(parsed.unknown));
  for (const auto& [name, value, neutral] : parsed.unimplemented) {
    fail(name, " is not implemented: it must be ", neutral, ", got ", value);
  }
  for (const std::string_view name : kExtraOutputs) {
    require(!object[std::string(name)].value_or(false), name, " is not implemented: results hold tokens and log_probs");
  }
  return std::move(parsed.options);
}

}  // namespace plait
