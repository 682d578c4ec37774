#include "plait/generate/engine.h"

#include "plait/core/check.h"
#include "plait/core/integers.h"

namespace plait {
namespace {

/// Unless given a budget to fill, the cache takes no more than this beyond what live sequences have needed.
constexpr int64_t kIdleKvBytes = 16 * kMiB;

Scheduler make_scheduler(const Model& model, const GeneratorOptions& options) {
  const int64_t page_bytes = model.backend.page_bytes(model.kv);
  const int64_t idle_pages = options.kv_memory ? model.kv_pages : kIdleKvBytes / page_bytes;
  return {KvCache(model.kv_pages, model.backend.page_tokens, idle_pages),
          {.sequences = options.max_batch_size, .tokens = options.prefill_chunk, .page_bytes = page_bytes}};
}

}  // namespace

Engine::Engine(const std::filesystem::path& folder, const GeneratorOptions& options)
    : model_(load_model(folder, options)),
      runner_(model_),
      scheduler_(make_scheduler(model_, options)),
      thread_([this] { serve(); }) {}

Engine::~Engine() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  news_.notify_one();
  thread_.join();
}

std::shared_ptr<Mailbox> Engine::generate(TokenIds prompt, const GenerateOptions& options) {
  GenerateOptions complete = model_.defaults.complete(options);
  const int64_t length = std::ssize(prompt);
  const auto job = make_job(std::move(prompt), length);
  job->branches.resize(complete.num_return_sequences.value_or(1));
  job->search.emplace(std::move(complete), length, info().max_positions);
  return enqueue(job);
}

std::shared_ptr<Mailbox> Engine::score(TokenIds tokens, int64_t first) {
  const int64_t length = std::ssize(tokens);
  const auto job = make_job(std::move(tokens), first);
  require(1 <= first && first <= length, "the first token to score must have an index from 1 to ", length, ", got ",
          first);
  require(length <= info().max_positions, "there are ", length, " tokens to score, but the model has only ",
          info().max_positions, " positions");
  if (first < length) return enqueue(job);
  job->branches.front().finish_reason = FinishReason::length;
  job->mailbox->finish(job->result());
  return job->mailbox;
}

std::shared_ptr<Job> Engine::make_job(TokenIds tokens, int64_t prompt_length) const {
  require(!tokens.empty() && prompt_length != 0, "the prompt is empty");
  check_tokens("the prompt", tokens, info().vocab_size);
  auto job = std::make_shared<Job>();
  job->mailbox = std::make_shared<Mailbox>(any_cancelled_);
  job->prompt_length = prompt_length;
  job->branches.push_back({.tokens = std::move(tokens)});
  return job;
}

std::shared_ptr<Mailbox> Engine::enqueue(const std::shared_ptr<Job>& job) {
  // With room for one whole sequence, the oldest can always finish. Its last token is never cached.
  const int64_t cached = round_up(job->max_length() - 1, model_.backend.page_tokens);
  const int64_t bytes = cached * info().kv_bytes_per_token;
  require(bytes <= info().kv_memory, "a request of up to ", job->max_length(), " tokens needs ", ByteCount{bytes},
          " of KV cache, but the budget is ", ByteCount{info().kv_memory}, "; raise kv_memory or lower max_new_tokens");
  {
    const std::scoped_lock lock(mutex_);
    arrivals_.push_back(job);
  }
  news_.notify_one();
  return job->mailbox;
}

GeneratorStats Engine::stats() {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void Engine::serve() {
  while (await_arrivals()) {
    // The team of threads stays together for as long as there is work, and sleeps when there is none.
    model_.backend.run(model_.stream, [&] {
      while (take_news()) step();
    });
  }
}

bool Engine::await_arrivals() {
  std::unique_lock lock(mutex_);
  news_.wait(lock, [&] { return closing_ || !arrivals_.empty(); });
  return !arrivals_.empty();
}

/// Returns whether there is work.
bool Engine::take_news() {
  const std::scoped_lock lock(mutex_);
  for (auto& job : arrivals_) scheduler_.add(std::move(job));
  arrivals_.clear();
  if (any_cancelled_->exchange(false) || closing_) scheduler_.drop_cancelled(closing_);
  return !scheduler_.idle();
}

void Engine::step() {
  try {
    const Step& step = scheduler_.schedule();
    {
      const std::scoped_lock lock(mutex_);
      stats_ = scheduler_.stats();
    }
    scheduler_.update(runner_.run(step));
  } catch (...) {
    scheduler_.fail_running(std::current_exception());
  }
}

}  // namespace plait
