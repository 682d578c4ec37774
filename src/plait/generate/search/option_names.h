#pragma once

#include <string>
#include <vector>

#include "plait/core/json.h"
#include "plait/generate/options.h"

namespace plait {

/// Those of the options below that are read only from a call, since transformers ignores them in a checkpoint.
template <class Visit>
void for_each_option_of_calls(const Visit& visit) {
  using Options = GenerateOptions;
  visit("frequency_penalty", &Options::frequency_penalty);
  visit("output_presence_penalty", &Options::output_presence_penalty);
  visit("top_logprobs", &Options::top_logprobs);
  visit("stream_sequences", &Options::stream_sequences);
  visit("num_assistant_tokens", &Options::num_assistant_tokens);
  visit("cache_salt", &Options::cache_salt);
  visit("adapter", &Options::adapter);
}

/// Calls `visit(name, member pointer)` for each option that has a name in transformers or in JSON.
template <class Visit>
void for_each_option(const Visit& visit) {
  using Options = GenerateOptions;
  visit("max_new_tokens", &Options::max_new_tokens);
  visit("min_new_tokens", &Options::min_new_tokens);
  visit("max_length", &Options::max_length);
  visit("min_length", &Options::min_length);
  visit("rel_len", &Options::rel_len);
  visit("eos_token_id", &Options::eos_token_id);
  visit("stop_strings", &Options::stop_strings);
  visit("do_sample", &Options::do_sample);
  visit("temperature", &Options::temperature);
  visit("top_k", &Options::top_k);
  visit("top_p", &Options::top_p);
  visit("min_p", &Options::min_p);
  visit("seed", &Options::seed);
  visit("num_return_sequences", &Options::num_return_sequences);
  visit("num_beams", &Options::num_beams);
  visit("length_penalty", &Options::length_penalty);
  visit("length_penalty_alpha", &Options::length_penalty_alpha);
  visit("diversity_rate", &Options::diversity_rate);
  visit("early_stopping", &Options::early_stopping);
  visit("prompt_lookup_num_tokens", &Options::prompt_lookup_num_tokens);
  visit("decoder_start_token_id", &Options::decoder_start_token_id);
  visit("bos_token_id", &Options::bos_token_id);
  visit("decoder_input_ids", &Options::decoder_input_ids);
  visit("token_type_ids", &Options::token_type_ids);
  visit("role_ids", &Options::role_ids);
  visit("sequence_bias", &Options::sequence_bias);
  visit("encoder_repetition_penalty", &Options::encoder_repetition_penalty);
  visit("repetition_penalty", &Options::repetition_penalty);
  visit("presence_penalty", &Options::presence_penalty);
  visit("no_repeat_ngram_size", &Options::no_repeat_ngram_size);
  visit("encoder_no_repeat_ngram_size", &Options::encoder_no_repeat_ngram_size);
  visit("bad_words_ids", &Options::bad_words_ids);
  visit("forced_bos_token_id", &Options::forced_bos_token_id);
  visit("forced_eos_token_id", &Options::forced_eos_token_id);
  visit("suppress_tokens", &Options::suppress_tokens);
  visit("begin_suppress_tokens", &Options::begin_suppress_tokens);
  visit("renormalize_logits", &Options::renormalize_logits);
  for_each_option_of_calls(visit);
}

/// An option of transformers that would change the output, and that Plait does not implement.
struct Unimplemented {
  std::string name;
  std::string value;
  std::string neutral;
};

/// A checkpoint's value of the wrong type, which is an error only for a run that would read it.
struct Unreadable {
  std::string name;
  std::string message;
};

struct ParsedOptions {
  GenerateOptions options;
  std::vector<Unimplemented> unimplemented;  // Only those that are not at their neutral value.
  std::vector<Unreadable> unreadable;
  std::vector<std::string> unknown;
};

enum class OptionSource : uint8_t { call, checkpoint };

ParsedOptions parse_options(const std::vector<std::pair<std::string, Json>>& members, OptionSource source);

}  // namespace plait
