#include "plait/generate/engine/engine.h"

#include <future>

#include "plait/core/integers.h"
#include "plait/core/threads.h"
#include "plait/generate/engine/model_state.h"
#include "plait/generate/engine/speculation/load_drafter.h"
#include "plait/generate/engine/validate_request.h"

namespace plait {
namespace {

Scheduler make_scheduler(const Model& model, const GeneratorOptions& options, TensorParallelGroup& group) {
  const Scheduler::Limits limits{.sequences = options.max_batch_size, .tokens = options.prefill_chunk};
  std::optional<Scheduler> scheduler;
  group.together([&] { scheduler.emplace(make_cache(model, model.kv_pages, options), limits); });
  return std::move(scheduler).value();
}

}  // namespace

Engine::Engine(const std::filesystem::path& folder, const GeneratorOptions& options)
    : group_(options.comm),
      model_(load_model(folder, options, group_)),
      runner_(model_, group_),
      scheduler_(make_scheduler(model_, options, group_)),
      pacer_(options.max_pause),
      has_draft_(options.draft_model || options.drafts_with_mtp) {
  group_.together([&] {
    if (auto drafter = load_drafter(folder, options, model_, runner_, group_.shard())) {
      model_.info.weight_bytes += drafter->weight_bytes();
      scheduler_.speculator().add_proposer(std::move(drafter));
    }
    if (group_.shard().rank > 0) follower_ = std::make_unique<Follower>(model_, group_, runner_);
    start_thread();
  });
}

/// Returns once the engine thread has started its worker threads, so that nothing the caller does next can use up the
/// resources that they need.
void Engine::start_thread() {
  std::promise<int> team;
  std::future<int> team_size = team.get_future();
  const auto run = [this](std::promise<int> started) {
    try {
      int threads = model_.stream.threads;
      if (model_.backend.uses_host_threads) with_threads(threads, [&] { threads = thread_count(); });
      started.set_value(threads);
    } catch (...) {
      return started.set_exception(std::current_exception());
    }
    follower_ ? follower_->serve() : serve();
  };
  try {
    thread_ = std::thread(run, std::move(team));
    model_.info.threads = team_size.get();
  } catch (const std::exception& error) {
    if (thread_.joinable()) thread_.join();
    fail<Error>("cannot start the generator's thread (see ulimit -v and -u): ", error.what());
  }
}

Engine::~Engine() {
  if (follower_) group_.leave();
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  wakeup_.notify_one();
  thread_.join();
}

std::shared_ptr<const Settings> Engine::prepare(const GenerateOptions& options) {
  auto settings = settings_factory_.make(options);
  check_suits_model(model_, settings->options, options);
  return settings;
}

std::shared_ptr<RequestChannel> Engine::generate(TokenIds prompt, std::shared_ptr<const Settings> settings,
                                                 OutputRules rules) {
  return enqueue(make_generating_job(model_, std::move(prompt), std::move(settings), std::move(rules)));
}

std::shared_ptr<RequestChannel> Engine::score(TokenIds tokens, std::optional<int64_t> first,
                                              const ScoringOptions& options) {
  return enqueue(make_scoring_job(model_, std::move(tokens), first, options));
}

std::shared_ptr<RequestChannel> Engine::follow() {
  require(follower_ != nullptr, "follow is for ranks other than 0");
  return follower_->only_follow();
}

void Engine::check(const std::shared_ptr<const Settings>& settings) const { check_limits(model_, settings); }

std::shared_ptr<RequestChannel> Engine::enqueue(const std::shared_ptr<Job>& job) {
  job->channel = std::make_shared<RequestChannel>(any_cancelled_);
  if (job->prompt_length == job->max_length()) {  // There is nothing to score.
    job->branches.front().finish_reason = FinishReason::length;
    job->finish();
    return job->channel;
  }
  if (follower_) return follower_->next_request();
  {
    const std::scoped_lock lock(mutex_);
    if (!group_.alone()) job->channel->forward_to(broadcast_, requests_++);
    arrivals_.push_back(job);
  }
  wakeup_.notify_one();
  return job->channel;
}

GeneratorStats Engine::stats() {
  const std::scoped_lock lock(mutex_);
  GeneratorStats stats = stats_;
  stats.waiting_sequences += std::ssize(arrivals_);
  return stats;
}

void Engine::check_health() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void Engine::set_failure(std::exception_ptr failure) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(failure);
}

void Engine::serve() {
  while (await_arrivals()) {
    // The worker threads stay in one parallel region for as long as there is work, and sleep when there is none.
    try {
      model_.backend.run(model_.stream, [&] {
        while (poll_requests()) step();
      });
      if (group_.alone()) set_failure(nullptr);
    } catch (...) {  // The device itself has failed.
      set_failure(std::current_exception());
      while (poll_requests()) scheduler_.fail_running(std::current_exception());
    }
    send_command(StepBroadcast::Command::idle);
  }
  send_command(StepBroadcast::Command::close);
}

void Engine::send_command(StepBroadcast::Command command) {
  try {
    if (!group_.alone()) broadcast_.send(group_.comm(), command);
  } catch (const comm::CommError&) {
    set_failure(std::current_exception());
  }
}

bool Engine::await_arrivals() {
  std::unique_lock lock(mutex_);
  const auto should_wake = [&] { return closing_ || !arrivals_.empty(); };
  if (group_.alone()) wakeup_.wait(lock, should_wake);
  // Followers must get a message within their timeout, so an idle engine sends heartbeats.
  while (!should_wake() &&
         !wakeup_.wait_for(lock, std::min(group_.timeout() / 4, std::chrono::duration<double>(5)), should_wake)) {
    lock.unlock();
    send_command(StepBroadcast::Command::idle);
    lock.lock();
  }
  return !arrivals_.empty();
}

/// Takes new requests and cancellations. Returns whether there is work.
bool Engine::poll_requests() {
  const std::scoped_lock lock(mutex_);
  for (auto& job : arrivals_) scheduler_.add(std::move(job));
  arrivals_.clear();
  if (any_cancelled_->exchange(false) || closing_) scheduler_.drop_cancelled(closing_);
  stats_ = scheduler_.stats();
  return !scheduler_.idle();
}

void Engine::publish_stats() {
  const std::scoped_lock lock(mutex_);
  stats_ = scheduler_.stats();
}

void Engine::step() {
  try {
    const Step& step = scheduler_.schedule(pacer_.tokens());
    publish_stats();
    const auto start = std::chrono::steady_clock::now();
    const int64_t vocabulary = model_.info.vocab_size;
    group_.together([&] {
      if (!group_.alone()) broadcast_.send(group_.comm(), StepBroadcast::Command::step, step);
      const auto choices = runner_.run(step, [&] { return scheduler_.masks().compute(vocabulary, vocabulary); });
      scheduler_.count_accepted(choices);
      publish_stats();
      scheduler_.update(choices);
    });
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    pacer_.record(step, seconds);
    scheduler_.speculator().record(step, seconds);
  } catch (...) {
    if (group_.alone()) return scheduler_.isolate(std::current_exception());
    // The other ranks have failed too, so no job could start again.
    set_failure(std::current_exception());
    scheduler_.fail_running(std::current_exception());
  }
}

}  // namespace plait
