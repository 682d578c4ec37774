#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/core/dtype.h"
#include "plait/core/export.h"

namespace plait {

using TokenIds = std::vector<int32_t>;

/// How to load and run a model.
struct GeneratorOptions {
  /// f32, bf16, f16, int8 or int4. By default, as stored.
  std::optional<DType> weight_dtype{};
  /// f32, bf16 or f16. By default the weights' type; beside quantised weights, bf16 if so stored and otherwise f16.
  std::optional<DType> kv_dtype{};
  /// The most bytes of cached keys and values. By default, half of the memory that the weights leave.
  std::optional<int64_t> kv_memory{};
  std::string device = "cpu";
  /// By default, the physical cores that affinity and cgroups allow.
  std::optional<int64_t> threads{};
  /// The most sequences in one step.
  int64_t max_batch_size = 64;
  /// The most tokens in one step.
  int64_t prefill_chunk = 512;
  /// Called while loading, with bytes done and bytes in all. It may throw to give up.
  std::function<void(int64_t, int64_t)> on_progress{};
};

/// Added to the score of the last of `tokens` when the others end the sequence so far.
struct SequenceBias {
  TokenIds tokens{};
  float bias = 0;
};

/// How to continue a prompt. Names and meanings are those of transformers; docs/options.md lists them. What is left
/// unset comes from the checkpoint's generation_config.json, and failing that from the default.
struct GenerateOptions {
  std::optional<int64_t> max_new_tokens{};
  std::optional<int64_t> min_new_tokens{};
  std::optional<int64_t> max_length{};
  std::optional<int64_t> min_length{};
  std::optional<TokenIds> eos_token_id{};
  std::optional<std::vector<std::string>> stop_strings{};

  std::optional<bool> do_sample{};
  std::optional<float> temperature{};
  std::optional<int64_t> top_k{};
  std::optional<float> top_p{};
  std::optional<float> min_p{};
  std::optional<uint64_t> seed{};
  std::optional<int64_t> num_return_sequences{};
  std::optional<int64_t> num_beams{};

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

  /// Reads an object such as {"do_sample": true, "top_p": 0.9}. Other options of transformers are refused by name,
  /// unless they have their neutral value, which switches them off.
  PLAIT_API static GenerateOptions from_json(std::string_view json);
};

}  // namespace plait
