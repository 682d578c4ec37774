#include "plait/generate/engine/model_state.h"

#include <algorithm>

namespace plait {
namespace {

/// An encoder sees a source once, so its blocks take turns in the same pages.
StateMemory place_encoder_state(Stack& encoder, const Backend& backend, DType kv_dtype) {
  StateMemory memory{.kv_dtype = kv_dtype};
  for (Sublayer& sublayer : encoder.sublayers) {
    for (const StateSpec& spec : sublayer.block->state(backend, kv_dtype)) {
      sublayer.state = {StatePlace{}};
      memory.page_bytes = std::max(memory.page_bytes, round_up(spec.bytes, kCacheLine));
    }
  }
  return memory;
}

}  // namespace

void place_state(Model& model, DType kv_dtype, int64_t step_tokens, bool for_one_step, TensorParallelGroup& group) {
  const Backend& backend = model.backend;
  Stack& decoder = model.network.decoder;
  std::vector<StateSpec> specs;
  std::vector<std::pair<Sublayer*, size_t>> users;  // Each part of a sublayer's state, as an index in `specs`.
  std::vector<size_t> vacated;
  for (size_t index = 0; Sublayer& sublayer : decoder.sublayers) {
    const bool is_read_later =
        std::ranges::count(decoder.sublayers, std::optional(index++), &Sublayer::state_owner) > 0;
    std::vector<size_t> vacant = vacated;
    for (StateSpec spec : sublayer.block->state(backend, kv_dtype)) {
      if (spec.group.window >= decoder.max_positions) spec.group.window = 0;
      const bool takes_turns = for_one_step && !is_read_later && spec.group.kind != StateKind::source;
      const auto same = std::ranges::find(vacant, spec, [&](size_t i) { return specs[i]; });
      if (takes_turns && same != vacant.end()) {
        users.emplace_back(&sublayer, *same);
        vacant.erase(same);
        continue;
      }
      if (takes_turns) vacated.push_back(specs.size());
      users.emplace_back(&sublayer, specs.size());
      specs.push_back(spec);
    }
  }

  model.layout = {.page_tokens = backend.page_tokens, .step_tokens = step_tokens, .regimes = decoder.regimes};
  const auto places = model.layout.place(specs, [&](int64_t bytes) { return -group.least(-bytes); });
  for (const auto& [sublayer, spec] : users) sublayer->state.push_back(places[spec]);
  for (Sublayer& sublayer : decoder.sublayers) {
    if (sublayer.state_owner) sublayer.state = decoder.sublayers[*sublayer.state_owner].state;
  }
  model.state.page_bytes = model.layout.page_bytes;
  model.state.kv_dtype = kv_dtype;
  if (auto& encoder = model.network.encoder) {
    model.encoder_state = place_encoder_state(*encoder, backend, backend.scratch_kv_dtype(kv_dtype));
  }
}

KvCache make_cache(const Model& model, int64_t pages, const GeneratorOptions& options) {
  // Without a `kv_memory` budget to fill, idle pages take at most this much beyond what live sequences have needed.
  constexpr int64_t kIdleKvBytes = 16 * kMiB;
  const StateLayout& layout = model.layout;
  const bool is_taken = options.kv_memory || options.keep_prefixes || !model.backend.commits_memory_on_write;
  const int64_t idle_pages = is_taken ? pages : kIdleKvBytes / layout.page_bytes + layout.resume_pages();
  // With an encoder or a bidirectional prompt, a token's keys depend on more than the tokens before it.
  const bool shares_prefixes = !model.network.encoder && !model.network.bidirectional_prompt;
  return {layout, pages, idle_pages, shares_prefixes};
}

}  // namespace plait
