#include "plait/generate/generator.h"

#include "plait/core/check.h"
#include "plait/generate/engine/engine.h"
#include "plait/generate/engine/prepared_call.h"
#include "plait/generate/engine/request_channel.h"

namespace plait {

Request& Request::operator=(Request&& other) noexcept {
  Request replaced(std::move(other));
  std::swap(channel_, replaced.channel_);
  return *this;
}

Request::~Request() {
  if (!channel_) return;
  if (channel_->process().is_this_one()) {
    channel_->cancel();
  } else {
    // Destroying a condition variable that a thread of the parent was waiting on would hang.
    std::construct_at(&channel_);  // Forgets the pointer, releasing nothing.
  }
}

RequestChannel& Request::channel() const {
  require<Error>(channel_ != nullptr, "this Request has been moved from");
  channel_->process().require_this_one("Request");
  return *channel_;
}

TokenIds Request::next() {
  for (std::vector<Chunk> chunks = next_chunks(); !chunks.empty(); chunks = next_chunks()) {
    if (chunks.front().index == 0 && !chunks.front().tokens.empty()) return std::move(chunks.front().tokens);
  }
  return {};
}

std::vector<Chunk> Request::next_chunks() { return channel().take_chunks(); }
Result Request::wait() const { return channel().result(); }
void Request::cancel() { channel().cancel(); }
bool Request::ready(std::chrono::milliseconds patience) const { return channel().await_tokens(patience); }
bool Request::done(std::chrono::milliseconds patience) const { return channel().await_end(patience); }
void Request::on_progress(std::function<void()> callback) { channel().on_progress(std::move(callback)); }
void Request::on_end(std::function<void()> callback) { channel().on_end(std::move(callback)); }

Generator::Generator(const std::filesystem::path& folder, const GeneratorOptions& options)
    : engine_(new Engine(folder, options)) {}
Generator::Generator(Generator&& other) noexcept = default;
Generator& Generator::operator=(Generator&& other) noexcept = default;
Generator::~Generator() = default;

void Generator::Shutdown::operator()(Engine* engine) const {
  if (engine->process().is_this_one()) delete engine;
}

Engine& Generator::engine() const {
  require<Error>(engine_ != nullptr, "this Generator has been moved from");
  engine_->process().require_this_one("Generator");
  return *engine_;
}

PreparedCall::PreparedCall(const Generator& generator, const GenerateOptions& options)
    : generator_(generator), settings_(generator.engine().prepare(options)) {}

void PreparedCall::check() const { generator_.engine().check(settings_); }

Request PreparedCall::submit(TokenIds prompt, OutputRules rules) const {
  return Request(generator_.engine().generate(std::move(prompt), settings_, std::move(rules)));
}

Request Generator::submit(TokenIds prompt, const GenerateOptions& options) {
  return PreparedCall(*this, options).submit(std::move(prompt));
}

Request Generator::submit_scoring(TokenIds tokens, std::optional<int64_t> first, const ScoringOptions& options) {
  return Request(engine().score(std::move(tokens), first, options));
}

std::vector<Result> Generator::generate(const std::vector<TokenIds>& prompts, const GenerateOptions& options) {
  if (prompts.empty()) return {};
  const PreparedCall call(*this, options);
  std::vector<Request> requests;
  requests.reserve(prompts.size());
  for (const TokenIds& prompt : prompts) requests.push_back(call.submit(prompt));
  std::vector<Result> results;
  results.reserve(requests.size());
  for (const Request& request : requests) results.push_back(request.wait());
  return results;
}

std::vector<std::vector<float>> Generator::log_probs(const std::vector<TokenIds>& prompts,
                                                     const std::vector<TokenIds>& targets) {
  require(targets.empty() || targets.size() == prompts.size(), "log_probs: expected a target for each of the ",
          prompts.size(), " prompts, got ", targets.size());
  std::vector<Request> requests;
  for (size_t i = 0; i < prompts.size(); ++i) {
    TokenIds tokens = prompts[i];
    if (!targets.empty()) tokens.insert(tokens.end(), targets[i].begin(), targets[i].end());
    requests.push_back(
        submit_scoring(std::move(tokens), targets.empty() ? std::nullopt : std::optional(std::ssize(prompts[i]))));
  }
  std::vector<std::vector<float>> results;
  results.reserve(requests.size());
  for (const Request& request : requests) results.push_back(request.wait().log_probs);
  return results;
}

Request Generator::follow() { return Request(engine().follow()); }
void Generator::check(const GenerateOptions& options) const { PreparedCall(*this, options).check(); }

std::vector<std::string> Generator::warnings(const GenerateOptions& options) const {
  std::vector<std::string> sentences = engine().defaults().warnings(options);
  if (options.num_assistant_tokens.value_or(0) > 0 && !engine().has_draft())
    sentences.emplace_back("num_assistant_tokens has no effect without a draft model");
  return sentences;
}

const GenerateOptions& Generator::defaults() const { return engine().defaults().options(); }
const ModelInfo& Generator::info() const { return engine().info(); }
GeneratorStats Generator::stats() const { return engine().stats(); }
void Generator::check_health() const { engine().check_health(); }

}  // namespace plait
