#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/core/dtype.h"
#include "plait/core/export.h"
#include "plait/generate/token_matcher.h"

namespace plait {

namespace comm {
class Communicator;
}

using TokenIds = std::vector<int32_t>;

/// How to load and run a model.
struct GeneratorOptions {
  /// f32, bf16, f16, int8 or int4. By default, as stored.
  std::optional<DType> weight_dtype{};
  /// f32, bf16, f16 or int8. By default the weights' type; beside quantised ones, bf16 if so stored and otherwise f16.
  std::optional<DType> kv_dtype{};
  /// The most bytes of cached keys and values. By default, a share of the memory that the weights leave.
  std::optional<int64_t> kv_memory{};
  /// "cpu", or "cuda" or "cuda:N", which take only float types and one rank.
  std::string device = "cpu";
  /// By default, the physical cores that affinity and cgroups allow.
  std::optional<int64_t> threads{};
  /// The most sequences in one step. Each beam is one.
  int64_t max_batch_size = 64;
  /// The most tokens in one step, but that a source or a bidirectional prompt is never split.
  int64_t prefill_chunk = 512;
  /// Ranks to split the model among. Each makes its generator, and then the same calls in the same order, or else
  /// `follow`. Rank 0's prompts, options and cancellations are those that count. It is used only while constructing.
  comm::Communicator* comm = nullptr;
  /// Called while loading, with bytes done and bytes in all. It may throw to give up.
  std::function<void(int64_t, int64_t)> on_progress{};
  /// Lets the prefixes of finished requests fill the whole KV budget, as they do anyway if `kv_memory` is given.
  bool keep_prefixes = false;
  /// In seconds. While any sequence is decoding, a step takes only as much of a new prompt as lasts about this long, or
  /// as long as six decoding steps if that is more. By default it takes `prefill_chunk` tokens.
  std::optional<double> max_pause{};
  /// The folder of a LoRA adapter, which is merged into the weights while they load.
  std::optional<std::filesystem::path> adapter{};
  /// The folders of adapters that run side by side, by the names with which requests choose them.
  std::map<std::string, std::filesystem::path> adapters{};
  /// A smaller model with the same tokens, whose guesses each step verifies. It never changes a result.
  std::optional<std::filesystem::path> draft_model{};
  /// Drafts with the checkpoint's own head for multi-token prediction instead.
  bool drafts_with_mtp = false;
};

/// Added to the score of the last of `tokens` when the others end the sequence so far.
struct SequenceBias {
  TokenIds tokens{};
  float bias = 0;

  bool operator==(const SequenceBias&) const = default;
};

/// When beam search ends, once it has `num_beams` finished sequences. transformers spells these false, true and
/// "never".
enum class EarlyStopping : uint8_t {
  unlikely,  ///< When no live beam would beat them if it ended now.
  at_once,
  never,  ///< Only when no live beam ever could.
};

/// How to continue a prompt, or with an encoder-decoder model, to translate or summarise it. Names and meanings are
/// those of transformers; docs/options.md lists them. What is left unset comes from the checkpoint's
/// generation_config.json, and failing that from the default.
struct GenerateOptions {
  std::optional<int64_t> max_new_tokens{};
  std::optional<int64_t> min_new_tokens{};
  std::optional<int64_t> max_length{};
  std::optional<int64_t> min_length{};
  /// Adds the prompt's length to the limit on new tokens.
  std::optional<bool> rel_len{};
  std::optional<TokenIds> eos_token_id{};
  std::optional<std::vector<std::string>> stop_strings{};

  std::optional<bool> do_sample{};
  std::optional<float> temperature{};  // 0 is greedy search.
  std::optional<int64_t> top_k{};
  std::optional<float> top_p{};
  std::optional<float> min_p{};
  std::optional<uint64_t> seed{};
  std::optional<int64_t> num_return_sequences{};

  std::optional<int64_t> num_beams{};
  std::optional<float> length_penalty{};
  std::optional<float> length_penalty_alpha{};
  std::optional<float> diversity_rate{};
  std::optional<EarlyStopping> early_stopping{};

  /// Guesses up to this many tokens a step from the prompt and the output so far. It never changes a result.
  std::optional<int64_t> prompt_lookup_num_tokens{};

  // For encoder-decoder models:
  std::optional<int32_t> decoder_start_token_id{};
  std::optional<int32_t> bos_token_id{};
  std::optional<TokenIds> decoder_input_ids{};

  // For prefix language models, one for each token of the prompt:
  std::optional<TokenIds> token_type_ids{};
  std::optional<TokenIds> role_ids{};

  std::optional<std::vector<SequenceBias>> sequence_bias{};
  std::optional<float> encoder_repetition_penalty{};
  std::optional<float> repetition_penalty{};
  std::optional<float> presence_penalty{};
  std::optional<int64_t> no_repeat_ngram_size{};
  std::optional<int64_t> encoder_no_repeat_ngram_size{};
  std::optional<std::vector<TokenIds>> bad_words_ids{};
  std::optional<int32_t> forced_bos_token_id{};
  std::optional<TokenIds> forced_eos_token_id{};
  std::optional<TokenIds> suppress_tokens{};
  std::optional<TokenIds> begin_suppress_tokens{};
  std::optional<bool> renormalize_logits{};

  /// The bytes that each token id spells. Needed only to match `stop_strings`.
  std::shared_ptr<const std::vector<std::string>> token_bytes{};
  /// Options that Plait does not implement, to run without although generation_config.json sets them.
  std::vector<std::string> switched_off{};

  // A checkpoint cannot set the rest.
  /// Subtracted from a token's score for each time that it occurs in the output.
  std::optional<float> frequency_penalty{};
  /// As `presence_penalty`, but the prompt's tokens do not count.
  std::optional<float> output_presence_penalty{};
  /// How many of the likeliest tokens to report at each position.
  std::optional<int64_t> top_logprobs{};
  /// Streams all `num_return_sequences` sequences, through `Request::next_chunks`.
  std::optional<bool> stream_sequences{};
  /// Only requests with the same salt share cached prefixes.
  std::optional<std::string> cache_salt{};
  /// A name in `GeneratorOptions::adapters`. By default, the model runs without any of those.
  std::optional<std::string> adapter{};
  /// Restricts the output to a grammar. Each sequence gets a fork of it.
  std::shared_ptr<const TokenMatcher> matcher{};
  /// With a draft, guesses this many tokens a step, or with 0 none. By default, as many as are found to pay.
  std::optional<int64_t> num_assistant_tokens{};

  /// Reads an object such as {"do_sample": true, "top_p": 0.9}. Other options of transformers are refused by name,
  /// unless they have their neutral value, which switches them off.
  PLAIT_API static GenerateOptions from_json(std::string_view json);
};

/// The options of `GenerateOptions` that also apply to scoring given tokens.
struct ScoringOptions {
  int64_t top_logprobs = 0;
  std::string cache_salt{};
  std::optional<std::string> adapter{};
};

}  // namespace plait
