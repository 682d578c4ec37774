#include "plait/generate/search/option_checks.h"

#include <cmath>

#include "plait/core/check.h"
#include "plait/generate/search/defaults.h"

namespace plait {
namespace {

constexpr int64_t kMaxSequences = 1024;
constexpr int64_t kMaxTopLogprobs = 128;

}  // namespace

void check_numbers(const GenerateOptions& options, std::string_view origin) {
  const auto at_least = [&](const char* name, std::optional<int64_t> value, int64_t least) {
    if (value) require(*value >= least, origin, name, " must be at least ", least, ", got ", *value);
  };
  const auto fraction = [&](const char* name, std::optional<float> value) {
    if (value) require(0 <= *value && *value <= 1, origin, name, " must be from 0 to 1, got ", *value);
  };
  const auto positive = [&](const char* name, std::optional<float> value) {
    if (value) require(*value > 0 && std::isnormal(*value), origin, name, " must be finite and above 0, got ", *value);
  };
  at_least("max_new_tokens", options.max_new_tokens, 1);
  at_least("min_new_tokens", options.min_new_tokens, 0);
  at_least("max_length", options.max_length, 1);
  at_least("min_length", options.min_length, 0);
  at_least("top_k", options.top_k, 0);
  at_least("no_repeat_ngram_size", options.no_repeat_ngram_size, 0);
  at_least("encoder_no_repeat_ngram_size", options.encoder_no_repeat_ngram_size, 0);
  at_least("num_beams", options.num_beams, 1);
  at_least("num_return_sequences", options.num_return_sequences, 1);
  fraction("top_p", options.top_p);
  fraction("min_p", options.min_p);
  positive("repetition_penalty", options.repetition_penalty);
  positive("encoder_repetition_penalty", options.encoder_repetition_penalty);
  const float temperature = options.temperature.value_or(0);
  require(temperature == 0 || (temperature > 0 && std::isnormal(temperature)), origin,
          "temperature must be finite and above 0, or 0 for greedy search, got ", temperature);
  const auto finite = [&](const char* name, std::optional<float> value) {
    if (value) require(std::isfinite(*value), origin, name, " must be finite, got ", *value);
  };
  finite("presence_penalty", options.presence_penalty);
  finite("output_presence_penalty", options.output_presence_penalty);
  finite("frequency_penalty", options.frequency_penalty);
  finite("length_penalty", options.length_penalty);
  finite("length_penalty_alpha", options.length_penalty_alpha);
  finite("diversity_rate", options.diversity_rate);
  require(options.diversity_rate.value_or(0) >= 0, origin, "diversity_rate must be at least 0, got ",
          options.diversity_rate.value_or(0));
  at_least("prompt_lookup_num_tokens", options.prompt_lookup_num_tokens, 0);
  const int64_t top = options.top_logprobs.value_or(0);
  require(0 <= top && top <= kMaxTopLogprobs, "top_logprobs must be from 0 to ", kMaxTopLogprobs, ", got ", top);
}

void check_combinations(const GenerateOptions& options) {
  const int64_t beams = options.num_beams.value_or(1);
  const int64_t sequences = options.num_return_sequences.value_or(1);
  require(beams <= kMaxBeams, "num_beams must be at most ", kMaxBeams, ", got ", beams);
  require(sequences <= kMaxSequences, "num_return_sequences must be at most ", kMaxSequences, ", got ", sequences);
  require(sequences == 1 || beams > 1 || options.do_sample == true, "num_return_sequences of ", sequences,
          " needs num_beams, or do_sample and a temperature above 0: greedy search has only one result");
  require(beams == 1 || sequences <= beams, "num_return_sequences of ", sequences, " is more than num_beams of ",
          beams);
  require(!options.length_penalty || !options.length_penalty_alpha,
          "length_penalty conflicts with length_penalty_alpha: set only one");
}

void check_own_choices(const GenerateOptions& given, int64_t beams) {
  const int64_t least = given.min_new_tokens.value_or(0);
  require(given.rel_len == true || least <= given.max_new_tokens.value_or(least), "min_new_tokens of ", least,
          " conflicts with max_new_tokens of ", given.max_new_tokens.value_or(0));
  require(beams <= 1 || given.prompt_lookup_num_tokens.value_or(0) == 0,
          "prompt_lookup_num_tokens conflicts with num_beams of ", beams, ": set num_beams to 1");
  require(beams > 1 || given.diversity_rate.value_or(0) == 0, "diversity_rate needs num_beams above 1");
  require(beams > 1 || given.length_penalty_alpha.value_or(0) == 0, "length_penalty_alpha needs num_beams above 1");
}

}  // namespace plait
