#pragma once

#include <atomic>
#include <condition_variable>
#include <filesystem>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "plait/core/process.h"
#include "plait/generate/engine/follower.h"
#include "plait/generate/engine/model.h"
#include "plait/generate/engine/runner.h"
#include "plait/generate/engine/scheduler.h"

namespace plait {

/// Takes requests from any thread. One engine thread schedules, runs and updates them until they have ended. On a rank
/// other than 0, that thread runs the steps that rank 0 broadcasts instead.
class Engine {
 public:
  Engine(const std::filesystem::path& folder, const GeneratorOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  std::shared_ptr<const Settings> prepare(const GenerateOptions& options);
  std::shared_ptr<RequestChannel> generate(TokenIds prompt, std::shared_ptr<const Settings> settings,
                                           OutputRules rules);
  std::shared_ptr<RequestChannel> score(TokenIds tokens, std::optional<int64_t> first, const ScoringOptions& options);
  std::shared_ptr<RequestChannel> follow();
  void check(const std::shared_ptr<const Settings>& settings) const;

  const Process& process() const { return process_; }
  const Defaults& defaults() const { return model_.defaults; }
  const ModelInfo& info() const { return model_.info; }
  bool has_draft() const { return has_draft_; }
  GeneratorStats stats();
  void check_health();

 private:
  std::shared_ptr<RequestChannel> enqueue(const std::shared_ptr<Job>& job);
  void start_thread();
  void serve();
  bool await_arrivals();
  bool poll_requests();
  void publish_stats();
  void step();
  void set_failure(std::exception_ptr failure);
  void send_command(StepBroadcast::Command command);

  Process process_;
  TensorParallelGroup group_;
  Model model_;
  SettingsFactory settings_factory_{model_.defaults};
  Runner runner_;
  Scheduler scheduler_;
  PrefillPacer pacer_;
  bool has_draft_;
  StepBroadcast broadcast_;
  std::unique_ptr<Follower> follower_;
  std::shared_ptr<std::atomic<bool>> any_cancelled_ = std::make_shared<std::atomic<bool>>();

  std::mutex mutex_;  // Guards the five members below.
  int64_t requests_ = 0;
  std::vector<std::shared_ptr<Job>> arrivals_;
  GeneratorStats stats_;
  std::exception_ptr failure_;  // Of the engine as a whole.
  bool closing_ = false;
  std::condition_variable wakeup_;

  std::thread thread_;
};

}  // namespace plait
