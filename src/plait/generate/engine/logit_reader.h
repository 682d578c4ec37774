#pragma once

#include <span>

#include "plait/generate/engine/runner.h"
#include "plait/generate/engine/scheduler.h"

namespace plait {

/// Tokens that a model reads from an empty context, of which it predicts those from index `first` on. With an encoder,
/// the tokens before `first` are the source.
struct Window {
  TokenIds tokens;
  int64_t first;
};

/// Gives a model's whole predictions for given texts, to compare models by. It works on the calling thread.
class LogitReader {
 public:
  LogitReader(const std::filesystem::path& checkpoint, const GeneratorOptions& options, MatrixList* list = nullptr);

  const ModelInfo& info() const { return model_.info; }

  /// Fills `out`, [predicted tokens, vocabulary].
  void read(const Window& window, std::span<float> out);

  /// The same for several windows, one after another in `out`, which may also be empty. `matmul` is called in place of
  /// the back end's, and no threads spin meanwhile.
  void read_in_one_step(std::span<const Window> windows, std::span<float> out, Pass::Matmul matmul);

 private:
  Scheduler schedule(std::span<const Window> windows, std::span<float> out, int64_t step_tokens);
  void finish();

  TensorParallelGroup alone_;
  Model model_;
  Runner runner_{model_, alone_};
  int64_t step_tokens_;
  std::vector<std::shared_ptr<Job>> jobs_;
};

}  // namespace plait
