#include "plait/generate/engine/logit_reader.h"

#include "plait/core/check.h"
#include "plait/generate/engine/validate_request.h"

namespace plait {

LogitReader::LogitReader(const std::filesystem::path& checkpoint, const GeneratorOptions& options, MatrixList* list)
    : model_(load_model(checkpoint, options, alone_, list)), step_tokens_(options.prefill_chunk) {}

void LogitReader::read(const Window& window, std::span<float> out) {
  Scheduler scheduler = schedule({&window, 1}, out, step_tokens_);
  runner_.replace_matmul({});
  model_.backend.run(model_.stream, [&] {
    while (!scheduler.idle()) scheduler.update(runner_.run(scheduler.schedule()));
  });
  finish();
}

void LogitReader::read_in_one_step(std::span<const Window> windows, std::span<float> out, Pass::Matmul matmul) {
  int64_t tokens = 0;
  for (const Window& window : windows) tokens += std::ssize(window.tokens) + 1;  // A decoder may add a start token.
  Scheduler scheduler = schedule(windows, out, tokens);
  runner_.replace_matmul(std::move(matmul));
  scheduler.update(runner_.run(scheduler.schedule()));
  require<OutOfMemoryError>(scheduler.idle(), "there is not enough memory to read ", windows.size(),
                            " windows of text at once");
  finish();
}

Scheduler LogitReader::schedule(std::span<const Window> windows, std::span<float> out, int64_t step_tokens) {
  Scheduler scheduler(KvCache(model_.layout, model_.kv_pages, 0, false), {std::ssize(windows), step_tokens});
  jobs_.clear();
  int64_t rows = 0;
  for (const auto& [tokens, first] : windows) {
    jobs_.push_back(make_scoring_job(model_, tokens, first, {}));
    jobs_.back()->channel = std::make_shared<RequestChannel>();
    scheduler.add(jobs_.back());
    rows += std::ssize(tokens) - first;
  }
  const int64_t vocabulary = info().vocab_size;
  require(rows > 0 && (out.empty() || std::ssize(out) == rows * vocabulary),
          "expected room for a row of logits for each token to predict, got ", out.size(), " floats");
  runner_.on_logits = [this, out, vocabulary](const TensorView& logits) mutable {
    for (int64_t row = 0; row < logits.shape[0] && !out.empty(); ++row, out = out.subspan(vocabulary))
      model_.backend.read_back(out.data(), logits.floats(row), vocabulary * int64_t{sizeof(float)});
  };
  return scheduler;
}

void LogitReader::finish() {
  for (const auto& job : jobs_) job->channel->result();  // It throws if the job failed.
}

}  // namespace plait
