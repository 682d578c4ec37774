#include "plait/generate/search/option_use.h"

#include <algorithm>
#include <initializer_list>

#include "plait/core/check.h"

namespace plait {

OptionUse::OptionUse(const GenerateOptions& merged, bool has_encoder)
    : zero_temperature_(merged.temperature == 0.0F),
      samples_(merged.do_sample == true && !zero_temperature_),
      has_beams_(merged.num_beams.value_or(1) > 1),
      may_contrast_(!samples_ && !zero_temperature_ && !has_beams_ && (!merged.top_k || *merged.top_k > 1)),
      has_encoder_(has_encoder),
      has_start_(merged.decoder_start_token_id.has_value()),
      has_max_new_tokens_(merged.max_new_tokens.has_value()),
      has_min_new_tokens_(merged.min_new_tokens.has_value()) {}

std::string_view OptionUse::why_unread(std::string_view name) const {
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  if (!samples_ &&
      is({"temperature", "top_k", "top_p", "min_p", "seed", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"})) {
    return zero_temperature_ ? "at a temperature of 0, which is greedy search" : "without do_sample";
  }
  if (!has_beams_ &&
      is({"length_penalty", "length_penalty_alpha", "diversity_rate", "early_stopping", "num_beam_groups"})) {
    return "without num_beams above 1";
  }
  if (has_beams_ &&
      is({"prompt_lookup_num_tokens", "num_assistant_tokens", "dola_layers", "assistant_early_exit", "use_mtp"})) {
    return "with num_beams above 1";
  }
  if (!may_contrast_ && name == "penalty_alpha") return "outside contrastive search";
  if (!has_encoder_ && is({"decoder_start_token_id", "bos_token_id"})) return "on a model without an encoder";
  if (has_start_ && name == "bos_token_id") return "beside decoder_start_token_id";
  if (has_max_new_tokens_ && name == "max_length") return "when the call or the checkpoint sets max_new_tokens";
  if (has_min_new_tokens_ && name == "min_length") return "when the call or the checkpoint sets min_new_tokens";
  // The following options depend on features that are themselves refused.
  if (name == "diversity_penalty") return "without num_beam_groups";
  if (is({"assistant_ensemble_weight", "speculation_type"})) return "without an assistant model";
  if (name == "remove_invalid_values") return "on finite scores, and others are an error";
  return "";
}

std::vector<std::string> OptionUse::warnings(const GenerateOptions& given) const {
  std::vector<std::string> sentences;
  const auto warn_if = [&](bool asks, std::string_view name) {
    if (asks && !reads(name)) sentences.push_back(concat(name, " has no effect ", why_unread(name)));
  };
  if (given.do_sample == true && zero_temperature_ && !given.temperature) {
    sentences.emplace_back("do_sample has no effect at the checkpoint's temperature of 0; give a temperature too");
  }
  warn_if(given.temperature.value_or(1) != 1 && !zero_temperature_, "temperature");
  warn_if(given.top_k.value_or(0) != 0, "top_k");
  warn_if(given.top_p.value_or(1) != 1, "top_p");
  warn_if(given.min_p.value_or(0) != 0, "min_p");
  warn_if(given.seed.has_value(), "seed");
  warn_if(given.length_penalty.value_or(1) != 1, "length_penalty");
  warn_if(given.early_stopping.value_or(EarlyStopping::unlikely) != EarlyStopping::unlikely, "early_stopping");
  warn_if(given.num_assistant_tokens.value_or(0) > 0, "num_assistant_tokens");
  warn_if(given.max_length.has_value(), "max_length");
  warn_if(given.min_length.value_or(0) != 0, "min_length");
  warn_if(given.decoder_start_token_id.has_value(), "decoder_start_token_id");
  return sentences;
}

}  // namespace plait
