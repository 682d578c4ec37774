#include "plait/generate/search/defaults.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "plait/core/check.h"

namespace plait {
namespace {

constexpr int64_t kMaxSequences = 1024;

std::filesystem::path options_file(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "generation_config.json";
  return std::filesystem::exists(file) ? file : folder / "config.json";
}

void check_numbers(const GenerateOptions& options) {
  const auto at_least = [](const char* name, std::optional<int64_t> value, int64_t least) {
    if (value) require(*value >= least, name, " must be at least ", least, ", got ", *value);
  };
  const auto fraction = [](const char* name, std::optional<float> value) {
    if (value) require(0 <= *value && *value <= 1, name, " must be from 0 to 1, got ", *value);
  };
  const auto positive = [](const char* name, std::optional<float> value) {
    if (value) require(*value > 0 && std::isnormal(*value), name, " must be finite and above 0, got ", *value);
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
  // Many callers spell greedy search as a temperature of 0.
  require(options.do_sample != true || options.temperature != 0.0F,
          "temperature must be above 0 when sampling; for greedy search, turn do_sample off");
  if (options.temperature != 0.0F) positive("temperature", options.temperature);
  const auto finite = [](const char* name, std::optional<float> value) {
    if (value) require(std::isfinite(*value), name, " must be finite, got ", *value);
  };
  finite("presence_penalty", options.presence_penalty);
  finite("length_penalty", options.length_penalty);
  finite("length_penalty_alpha", options.length_penalty_alpha);
  finite("diversity_rate", options.diversity_rate);
  require(options.diversity_rate.value_or(0) >= 0, "diversity_rate must be at least 0, got ",
          options.diversity_rate.value_or(0));
  at_least("prompt_lookup_num_tokens", options.prompt_lookup_num_tokens, 0);
}

void check_combinations(const GenerateOptions& options) {
  const int64_t beams = options.num_beams.value_or(1);
  const int64_t sequences = options.num_return_sequences.value_or(1);
  require(beams <= kMaxBeams, "num_beams must be at most ", kMaxBeams, ", got ", beams);
  require(sequences <= kMaxSequences, "num_return_sequences must be at most ", kMaxSequences, ", got ", sequences);
  require(sequences == 1 || beams > 1 || options.do_sample == true, "num_return_sequences of ", sequences,
          " needs do_sample or num_beams: greedy search has only one result");
  require(beams == 1 || sequences <= beams, "num_return_sequences of ", sequences, " is more than num_beams of ",
          beams);
  require(beams == 1 || options.prompt_lookup_num_tokens.value_or(0) == 0,
          "prompt_lookup_num_tokens conflicts with num_beams of ", beams, ": set num_beams to 1");
  require(!options.length_penalty || !options.length_penalty_alpha,
          "length_penalty conflicts with length_penalty_alpha: set only one");
}

/// What one call sets must agree. A checkpoint's settings may go unused, as when the call asks for one beam.
void check_own_choices(const GenerateOptions& given, const GenerateOptions& defaults) {
  const int64_t least = given.min_new_tokens.value_or(0);
  require(given.rel_len == true || least <= given.max_new_tokens.value_or(least), "min_new_tokens of ", least,
          " conflicts with max_new_tokens of ", given.max_new_tokens.value_or(0));
  const bool has_beams = given.num_beams.value_or(defaults.num_beams.value_or(1)) > 1;
  require(has_beams || given.diversity_rate.value_or(0) == 0, "diversity_rate needs num_beams above 1");
  require(has_beams || given.length_penalty_alpha.value_or(0) == 0, "length_penalty_alpha needs num_beams above 1");
}

void check_lists(const GenerateOptions& options, int64_t vocabulary) {
  for_each_option([&]<class T>(std::string_view name, std::optional<T> GenerateOptions::* field) {
    if constexpr (std::is_same_v<T, TokenIds>) {
      const bool holds_tokens = field != &GenerateOptions::token_type_ids && field != &GenerateOptions::role_ids;
      if (holds_tokens) check_tokens(name, (options.*field).value_or(T()), vocabulary);
    }
  });
  const auto check_entry = [&](std::string_view name, const TokenIds& tokens) {
    require(!tokens.empty(), name, " has an entry with no tokens");
    check_tokens(name, tokens, vocabulary);
  };
  if (options.forced_bos_token_id) check_entry("forced_bos_token_id", {*options.forced_bos_token_id});
  if (options.bad_words_ids) {
    for (const TokenIds& entry : *options.bad_words_ids) check_entry("bad_words_ids", entry);
  }
  if (options.sequence_bias) {
    for (const auto& [entry, bias] : *options.sequence_bias) {
      check_entry("sequence_bias", entry);
      require(!std::isnan(bias), "sequence_bias has a bias that is NaN");
    }
  }
  if (options.stop_strings) {
    for (const std::string& text : *options.stop_strings) {
      require(!text.empty(), "stop_strings has an empty string");
      require(options.token_bytes != nullptr, "stop_strings needs a tokenizer, or in C++, token_bytes");
    }
  }
}

}  // namespace

void check_tokens(std::string_view name, std::span<const int32_t> tokens, int64_t vocabulary) {
  for (const int32_t token : tokens) {
    require(0 <= token && token < vocabulary, name, " has token id ", token, ", outside the vocabulary of 0 to ",
            vocabulary - 1);
  }
}

Defaults::Defaults(const std::filesystem::path& folder, int64_t vocabulary, FamilyTokens family)
    : file_(options_file(folder)),
      parsed_(parse_options(Json::read(file_))),
      vocabulary_(vocabulary),
      family_(std::move(family)) {
  auto& eos = parsed_.options.eos_token_id;
  if (!eos && family_.eos) eos = TokenIds{*family_.eos};
  // Small models often keep a larger one's special tokens, which simply never come.
  const auto unknown = [&](int32_t token) { return token < 0 || token >= vocabulary; };
  if (eos) std::erase_if(*eos, unknown);
  std::erase_if(family_.banned, unknown);
}

std::optional<int32_t> Defaults::start(const GenerateOptions& given) const {
  const GenerateOptions& own = parsed_.options;
  for (const auto token :
       {given.decoder_start_token_id, own.decoder_start_token_id, given.bos_token_id, own.bos_token_id}) {
    if (token) return token;
  }
  return family_.start;
}

GenerateOptions Defaults::complete(GenerateOptions given) const {
  for (const auto& [name, value, neutral] : parsed_.unimplemented) {
    require(std::ranges::find(given.switched_off, name) != given.switched_off.end(), file_.filename().native(),
            " sets ", name, " to ", value, ", which is not implemented; set it to ", neutral, " to run without it");
  }
  check_numbers(given);
  check_own_choices(given, parsed_.options);
  const bool has_length_penalty = given.length_penalty || given.length_penalty_alpha;
  for_each_option([&](std::string_view name, auto field) {
    const bool replaced = has_length_penalty && name.starts_with("length_penalty");
    if (!(given.*field) && !replaced) given.*field = parsed_.options.*field;
  });
  given.decoder_start_token_id = start(given);
  if (!family_.banned.empty()) {
    TokenIds& suppressed = given.suppress_tokens ? *given.suppress_tokens : given.suppress_tokens.emplace();
    suppressed.insert(suppressed.end(), family_.banned.begin(), family_.banned.end());
  }
  check_numbers(given);
  check_combinations(given);
  check_lists(given, vocabulary_);
  return given;
}

}  // namespace plait
