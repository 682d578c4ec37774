#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "plait/core/error.h"
#include "plait/generate/options.h"
#include "plait/generate/result.h"

namespace plait {

class Engine;
class RequestChannel;
class PreparedCall;

/// A prompt being worked on. Any thread may use it, and destroying it cancels it.
class PLAIT_API Request {
 public:
  Request(Request&& other) noexcept = default;
  Request& operator=(Request&& other) noexcept;
  ~Request();

  /// Waits for tokens that earlier calls have not returned, and gives none once the request has ended. With several
  /// sequences or beams, the best one's tokens come at the end. Throws what made the request fail.
  TokenIds next();

  /// As `next`, with log-probabilities, and with `stream_sequences` a chunk for each sequence that has news. `next`
  /// would drop those of all but the first sequence.
  std::vector<Chunk> next_chunks();

  /// Waits for the end. Throws what made the request fail.
  Result wait() const;

  /// Ends the request after the step under way, keeping the tokens so far.
  void cancel();

  /// Whether `next` would return without waiting, once `patience` is up at the latest.
  bool ready(std::chrono::milliseconds patience = {}) const;
  /// The same for `wait`.
  bool done(std::chrono::milliseconds patience = {}) const;

  /// Has the engine's thread call `callback` on new tokens and at the end, for event loops. It must be quick, and must
  /// neither throw nor use this request.
  void on_progress(std::function<void()> callback);
  /// The same, only at the end.
  void on_end(std::function<void()> callback);

 private:
  friend class Generator;
  friend class PreparedCall;
  explicit Request(std::shared_ptr<RequestChannel> channel) : channel_(std::move(channel)) {}

  RequestChannel& channel() const;

  std::shared_ptr<RequestChannel> channel_;
};

/// What was loaded.
struct ModelInfo {
  std::string family;
  int64_t vocab_size = 0;
  int64_t max_positions = 0;
  /// The most tokens that the encoder takes, or 0 if there is none.
  int64_t max_source_positions = 0;
  DType weight_dtype = DType::f32;
  DType kv_dtype = DType::f32;
  int64_t threads = 0;
  int64_t weight_bytes = 0;
  /// The bytes of weights that a decoding step reads.
  int64_t step_bytes = 0;
  /// The weights in the layers' matmuls. A prompt token costs twice this many operations.
  int64_t layer_weights = 0;
  int64_t kv_bytes_per_token = 0;
  int64_t kv_memory = 0;
  /// The most tokens, prompt included, that one sequence can reach within both `max_positions` and `kv_memory`.
  int64_t max_context = 0;
};

/// Counts since loading, and the present load.
struct GeneratorStats {
  int64_t steps = 0;
  int64_t computed_tokens = 0;
  /// Tokens whose keys and values were found in the cache.
  int64_t reused_tokens = 0;
  /// Times that a sequence gave up its cache to an older one, to be recomputed later.
  int64_t preemptions = 0;
  /// Tokens that a draft or prompt lookup guessed or a grammar forced, and those of them that were right.
  int64_t guessed_tokens = 0;
  int64_t accepted_tokens = 0;
  /// The most that live sequences held at once.
  int64_t peak_kv_bytes = 0;
  /// What they hold now.
  int64_t kv_bytes = 0;
  int64_t running_sequences = 0;
  int64_t waiting_sequences = 0;
};

/// A model, and an engine that runs all its requests in one continuous batch. Any thread may use it.
class PLAIT_API Generator {
 public:
  /// Loads a folder that holds config.json and safetensors, or a GGUF file.
  explicit Generator(const std::filesystem::path& folder, const GeneratorOptions& options = {});
  Generator(Generator&& other) noexcept;
  Generator& operator=(Generator&& other) noexcept;
  /// Cancels the requests that remain.
  ~Generator();

  /// Starts on a prompt. What is wrong with it or with the options is thrown here.
  Request submit(TokenIds prompt, const GenerateOptions& options = {});

  /// One result for each prompt.
  std::vector<Result> generate(const std::vector<TokenIds>& prompts, const GenerateOptions& options = {});

  /// Starts on the log-probability of each of `tokens` from index `first` (or 1) on, given those before it. With an
  /// encoder, those before `first` are the source.
  Request submit_scoring(TokenIds tokens, std::optional<int64_t> first = {}, const ScoringOptions& options = {});

  /// For each prompt, the log-probabilities of its target's tokens, or without targets, of its own after the first.
  /// Encoder-decoder and prefix language models need targets.
  std::vector<std::vector<float>> log_probs(const std::vector<TokenIds>& prompts,
                                            const std::vector<TokenIds>& targets = {});

  /// For a rank other than 0 that would rather make no calls of its own. The request ends when rank 0's generator does.
  Request follow();

  /// Throws what `submit` would for these options, whatever the prompt.
  void check(const GenerateOptions& options) const;

  /// A sentence for each of these options that would have no effect, such as `top_p` without `do_sample`.
  std::vector<std::string> warnings(const GenerateOptions& options) const;

  /// What generation_config.json sets.
  const GenerateOptions& defaults() const;
  const ModelInfo& info() const;
  GeneratorStats stats() const;

  /// Throws what has broken the engine for all requests, if anything has: the loss of a rank, or of the device.
  void check_health() const;

 private:
  friend class PreparedCall;

  struct PLAIT_API Shutdown {
    void operator()(Engine* engine) const;
  };

  Engine& engine() const;

  std::unique_ptr<Engine, Shutdown> engine_;
};

}  // namespace plait
