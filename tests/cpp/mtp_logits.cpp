// Generates with an MTP head, and writes the logits of each of its guesses to stdout as raw floats. No result shows
// them, so this is how the Python tests compare them with a reference.
//
//   mtp_logits FOLDER DEVICE PREFILL_CHUNK NEW_TOKENS GUESSES PROMPT_TOKEN...

#include <cstdio>
#include <string>
#include <vector>

#include "plait/generate/engine/model_state.h"
#include "plait/generate/engine/scheduler.h"
#include "plait/generate/engine/speculation/load_drafter.h"
#include "plait/generate/engine/validate_request.h"

int main(int count, char** arguments) try {
  using namespace plait;
  const GeneratorOptions options{
      .device = arguments[2], .threads = 1, .prefill_chunk = std::stoi(arguments[3]), .drafts_with_mtp = true};
  TensorParallelGroup alone;
  const Model model = load_model(arguments[1], options, alone);
  Runner runner(model, alone);
  auto drafter = load_drafter(arguments[1], options, model, runner, alone.shard());
  drafter->runner().on_logits = [&](const TensorView& logits) {
    std::vector<float> row(logits.width());
    model.backend.read_back(row.data(), logits.data, logits.width() * int64_t{sizeof(float)});
    std::fwrite(row.data(), sizeof(float), row.size(), stdout);
  };
  Scheduler scheduler(make_cache(model, model.kv_pages, options), {1, options.prefill_chunk});
  scheduler.speculator().add_proposer(std::move(drafter));

  TokenIds prompt;
  for (int i = 6; i < count; ++i) prompt.push_back(std::stoi(arguments[i]));
  const auto settings = SettingsFactory(model.defaults)
                            .make({.max_new_tokens = std::stoi(arguments[4]),
                                   .eos_token_id = TokenIds(),
                                   .num_assistant_tokens = std::stoi(arguments[5])});
  const auto job = make_generating_job(model, prompt, settings, {});
  job->channel = std::make_shared<RequestChannel>(std::make_shared<std::atomic<bool>>());
  scheduler.add(job);
  model.backend.run(model.stream, [&] {
    while (!scheduler.idle()) scheduler.update(runner.run(scheduler.schedule()));
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
