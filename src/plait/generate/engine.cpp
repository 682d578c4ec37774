#include "plait/generate/engine.h"

#include "plait/core/integers.h"
#include "plait/generate/intake.h"

namespace plait {
namespace {

/// Unless given a budget to fill, the cache takes no more than this beyond what live sequences have needed.
constexpr int64_t kIdleKvBytes = 16 * kMiB;

Scheduler make_scheduler(const Model& model, const GeneratorOptions& options) {
  const int64_t page_bytes = model.backend.page_bytes(model.kv);
  const int64_t idle_pages = options.kv_memory ? model.kv_pages : kIdleKvBytes / page_bytes;
  // Otherwise a token's keys depend on more than the tokens before it.
  const bool shares_prefixes = !model.network.encoder && !model.network.bidirectional_prompt;
  return {KvCache(model.kv_pages, model.backend.page_tokens, idle_pages, shares_prefixes),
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
  return enqueue(make_generating_job(model_, std::move(prompt), options));
}

std::shared_ptr<Mailbox> Engine::score(TokenIds tokens, std::optional<int64_t> first) {
  return enqueue(make_scoring_job(model_, std::move(tokens), first));
}

void Engine::check(const GenerateOptions& options) const { check_options(model_, options); }

std::shared_ptr<Mailbox> Engine::enqueue(const std::shared_ptr<Job>& job) {
  job->mailbox = std::make_shared<Mailbox>(any_cancelled_);
  if (job->prompt_length == job->max_length()) {  // There is nothing to score.
    job->branches.front().finish_reason = FinishReason::length;
    job->finish();
    return job->mailbox;
  }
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
  stats_ = scheduler_.stats();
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
