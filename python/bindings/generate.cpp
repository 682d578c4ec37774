#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.h"
#include "gil.h"
#include "grammars.h"
#include "plait/comm/comm.h"
#include "plait/core/check.h"
#include "plait/core/interruption.h"
#include "plait/generate/engine/prepared_call.h"
#include "plait/generate/engine/tuner.h"
#include "plait/generate/generator.h"
#include "plait/generate/models/families.h"
#include "plait/generate/search/option_names.h"
#include "progress.h"
#include "wakeups.h"

namespace plait::python {
namespace {

using namespace nb::literals;

struct TokenBytes {
  std::shared_ptr<const std::vector<std::string>> tokens;
};

/// One call's options, which are completed and checked once however many prompts they go with.
struct PythonOptions {
  GenerateOptions given;
  nb::object generator{};  // The generator that `call` was prepared for.
  std::optional<PreparedCall> call{};

  const PreparedCall& prepared_for(const Generator& target) {
    if (nb::object owner = nb::find(target); !call || !owner.is(generator)) {
      call.emplace(target, given);
      generator = std::move(owner);
    }
    return call.value();
  }
};

/// The engine thread may come to hold the last reference to the `Wakeups`, so Python cannot be their only owner.
struct PythonWakeups {
  std::shared_ptr<Wakeups> shared = std::make_shared<Wakeups>();
};

struct PythonRequest {
  Request request;
  std::shared_ptr<Watchers> progress_watchers{};
  std::shared_ptr<Watchers> end_watchers{};

  void notify_once(const std::shared_ptr<Wakeups>& wakeups, int64_t key, bool at_end) {
    const auto is_due = [&] { return at_end ? request.done() : request.ready(); };
    if (is_due()) return wakeups->post(key);
    std::shared_ptr<Watchers>& watchers = at_end ? end_watchers : progress_watchers;
    if (!watchers) {
      watchers = std::make_shared<Watchers>();
      (request.*(at_end ? &Request::on_end : &Request::on_progress))([watchers] { watchers->notify(); });
    }
    watchers->add(wakeups, key);
    if (is_due()) watchers->notify();  // It may have become due before the watcher was added.
  }
};

/// Waits without the GIL, coming back often enough that Ctrl-C feels immediate.
void await(const Request& request, bool (Request::*condition)(std::chrono::milliseconds) const) {
  const auto holds_soon = [&] {
    const WithoutGil released;
    return (request.*condition)(std::chrono::milliseconds(100));
  };
  while (!holds_soon()) raise_pending_signal();
}

/// Ids arrive as Python's unbounded integers.
TokenIds to_token_ids(const nb::list& items, const Generator& generator) {
  TokenIds tokens;
  tokens.reserve(items.size());
  for (const nb::handle item : items) {
    if (nb::try_cast(item, tokens.emplace_back())) continue;
    require<InvalidType>(nb::isinstance<nb::int_>(item), "token ids must be integers, got ", nb::repr(item).c_str());
    fail("the prompt has token id ", nb::repr(item).c_str(), ", outside the vocabulary of 0 to ",
         generator.info().vocab_size - 1);
  }
  return tokens;
}

void load(Generator* place, const std::filesystem::path& folder, const std::string& weight_dtype,
          const std::string& kv_dtype, std::optional<int64_t> kv_memory, const std::string& device,
          std::optional<int64_t> threads, int64_t max_batch_size, int64_t prefill_chunk, comm::Communicator* comm,
          nb::handle on_progress, bool keep_prefixes, std::optional<double> max_pause,
          const std::optional<std::string>& adapter, const std::vector<std::pair<std::string, std::string>>& adapters,
          const std::optional<std::string>& draft_model, bool drafts_with_mtp) {
  with_progress(on_progress, [&](const auto& report) {
    new (place) Generator(folder, {.weight_dtype = parse_dtype("weight_dtype", weight_dtype),
                                   .kv_dtype = parse_dtype("kv_dtype", kv_dtype),
                                   .kv_memory = kv_memory,
                                   .device = device,
                                   .threads = threads,
                                   .max_batch_size = max_batch_size,
                                   .prefill_chunk = prefill_chunk,
                                   .comm = comm,
                                   .on_progress = report,
                                   .keep_prefixes = keep_prefixes,
                                   .max_pause = max_pause,
                                   .adapter = adapter,
                                   .adapters = {adapters.begin(), adapters.end()},
                                   .draft_model = draft_model,
                                   .drafts_with_mtp = drafts_with_mtp});
  });
}

void bind_tuning(nb::module_& module) {
  nb::class_<TunedShape>(module, "TunedShape")
      .def_ro("shape", &TunedShape::shape)
      .def_ro("rows", &TunedShape::rows)
      .def_ro("variant", &TunedShape::variant)
      .def_ro("default_seconds", &TunedShape::default_seconds)
      .def_ro("seconds", &TunedShape::seconds);
  nb::class_<TuningReport>(module, "TuningReport")
      .def_ro("file", &TuningReport::file)
      .def_ro("shapes", &TuningReport::shapes);
  module.def(
      "tune",
      [](const std::filesystem::path& folder, const std::string& weight_dtype, const std::string& device,
         std::optional<int64_t> threads, nb::handle on_progress) {
        return with_progress(on_progress, [&](const auto& report) {
          return tune(folder, {.weight_dtype = parse_dtype("weight_dtype", weight_dtype),
                               .device = device,
                               .threads = threads,
                               .on_progress = report});
        });
      },
      "folder"_a, nb::kw_only(), "weight_dtype"_a, "device"_a, "threads"_a.none(), "on_progress"_a.none());
}

const char* name_of(FinishReason reason) {
  return std::array{"stop", "length", "cancelled"}.at(static_cast<size_t>(reason));
}

/// For a `Sequence` or a `Chunk`.
template <class Part>
nb::list top_logprobs_of(const Part& part) {
  nb::list positions;
  for (const TopLogprobs& top : part.top_logprobs) {
    nb::list pairs;
    for (const auto [token, log_prob] : top) pairs.append(nb::make_tuple(token, log_prob));
    positions.append(pairs);
  }
  return positions;
}

/// The numbers and flags that generation_config.json sets.
nb::dict scalar_defaults(const Generator& generator) {
  nb::dict values;
  for_each_option([&](const char* name, auto field) {
    const auto& value = generator.defaults().*field;
    if constexpr (std::is_arithmetic_v<typename std::remove_cvref_t<decltype(value)>::value_type>) {
      if (value) values[name] = *value;
    }
  });
  return values;
}

void bind_records(nb::module_& module) {
  nb::class_<ModelInfo>(module, "ModelInfo", "What was loaded.")
      .def_ro("family", &ModelInfo::family)
      .def_ro("vocab_size", &ModelInfo::vocab_size)
      .def_ro("max_positions", &ModelInfo::max_positions)
      .def_ro("max_source_positions", &ModelInfo::max_source_positions)
      .def_prop_ro("weight_dtype", [](const ModelInfo& info) { return to_string(info.weight_dtype); })
      .def_prop_ro("kv_dtype", [](const ModelInfo& info) { return to_string(info.kv_dtype); })
      .def_ro("threads", &ModelInfo::threads)
      .def_ro("weight_bytes", &ModelInfo::weight_bytes)
      .def_ro("step_bytes", &ModelInfo::step_bytes)
      .def_ro("layer_weights", &ModelInfo::layer_weights)
      .def_ro("kv_bytes_per_token", &ModelInfo::kv_bytes_per_token)
      .def_ro("kv_memory", &ModelInfo::kv_memory)
      .def_ro("max_context", &ModelInfo::max_context);
  nb::class_<GeneratorStats>(module, "Stats", "Counts since loading, and the present load.")
      .def_ro("steps", &GeneratorStats::steps)
      .def_ro("computed_tokens", &GeneratorStats::computed_tokens)
      .def_ro("reused_tokens", &GeneratorStats::reused_tokens)
      .def_ro("preemptions", &GeneratorStats::preemptions)
      .def_ro("guessed_tokens", &GeneratorStats::guessed_tokens)
      .def_ro("accepted_tokens", &GeneratorStats::accepted_tokens)
      .def_ro("peak_kv_bytes", &GeneratorStats::peak_kv_bytes)
      .def_ro("kv_bytes", &GeneratorStats::kv_bytes)
      .def_ro("running_sequences", &GeneratorStats::running_sequences)
      .def_ro("waiting_sequences", &GeneratorStats::waiting_sequences);
  nb::class_<Sequence>(module, "Sequence")
      .def_ro("tokens", &Sequence::tokens)
      .def_ro("log_probs", &Sequence::log_probs)
      .def_ro("score", &Sequence::score)
      .def_ro("index", &Sequence::index)
      .def_prop_ro("top_logprobs", top_logprobs_of<Sequence>)
      .def_prop_ro("finish_reason", [](const Sequence& sequence) { return name_of(sequence.finish_reason); });
  nb::class_<Chunk>(module, "Chunk")
      .def_ro("index", &Chunk::index)
      .def_ro("tokens", &Chunk::tokens)
      .def_ro("log_probs", &Chunk::log_probs)
      .def_prop_ro("top_logprobs", top_logprobs_of<Chunk>)
      .def_prop_ro("finish_reason", [](const Chunk& chunk) {
        return chunk.finish_reason ? std::optional(name_of(*chunk.finish_reason)) : std::nullopt;
      });
  nb::class_<Result>(module, "Result")
      .def_ro("sequences", &Result::sequences)
      .def_ro("cached_tokens", &Result::cached_tokens);
}

void bind_options(nb::module_& module) {
  nb::class_<TokenBytes>(module, "TokenBytes", "What each token id spells.")
      .def(
          "__init__",
          [](TokenBytes* place, const std::vector<nb::bytes>& tokens) {
            auto spellings = std::make_shared<std::vector<std::string>>();
            for (const nb::bytes& token : tokens) spellings->emplace_back(token.c_str(), token.size());
            new (place) TokenBytes{std::move(spellings)};
          },
          "tokens"_a);
  nb::class_<PythonOptions>(module, "Options")
      .def_prop_ro("eos_token_id", [](const PythonOptions& self) { return self.given.eos_token_id; })
      .def_prop_ro("decoder_input_ids", [](const PythonOptions& self) { return self.given.decoder_input_ids; })
      .def(
          "__init__",
          [](PythonOptions* place, std::string_view json, const TokenBytes* token_bytes) {
            new (place) PythonOptions{GenerateOptions::from_json(json)};
            if (token_bytes != nullptr) place->given.token_bytes = token_bytes->tokens;
          },
          "json"_a, "token_bytes"_a = nb::none());
}

void bind_request(nb::module_& module) {
  nb::class_<PythonWakeups>(module, "Wakeups")
      .def(nb::init<>())
      .def("fileno", [](const PythonWakeups& self) { return self.shared->descriptor(); })
      .def("take", [](const PythonWakeups& self) { return self.shared->take(); });
  nb::class_<PythonRequest>(module, "Request")
      .def(
          "notify_once",
          [](PythonRequest& self, const PythonWakeups& wakeups, int64_t key, bool at_end) {
            self.notify_once(wakeups.shared, key, at_end);
          },
          "wakeups"_a, "key"_a, "at_end"_a)
      .def("next",
           [](PythonRequest& self) {
             await(self.request, &Request::ready);
             const WithoutGil released;  // Another thread may have taken the tokens meanwhile.
             return self.request.next_chunks();
           })
      .def("wait",
           [](const PythonRequest& self) {
             await(self.request, &Request::done);
             return self.request.wait();
           })
      .def("ready", [](const PythonRequest& self) { return self.request.ready(); })
      .def("done", [](const PythonRequest& self) { return self.request.done(); })
      .def("cancel", [](PythonRequest& self) { self.request.cancel(); });
}

}  // namespace

void bind_generate(nb::module_& module) {
  bind_records(module);
  bind_options(module);
  bind_request(module);
  bind_tuning(module);
  module.def("check_config", [](const std::filesystem::path& path) { find_text_model(Json::read(path)); }, "path"_a);
  nb::class_<Generator>(module, "Generator")
      .def("__init__", load, "folder"_a, nb::kw_only(), "weight_dtype"_a, "kv_dtype"_a, "kv_memory"_a.none(),
           "device"_a, "threads"_a.none(), "max_batch_size"_a, "prefill_chunk"_a, "comm"_a.none(),
           "on_progress"_a.none(), "keep_prefixes"_a, "max_pause"_a.none(), "adapter"_a.none(), "adapters"_a,
           "draft_model"_a.none(), "drafts_with_mtp"_a)
      .def_prop_ro("scalar_defaults", scalar_defaults)
      .def("check_health", &Generator::check_health)
      .def_prop_ro("info", &Generator::info, nb::rv_policy::copy)
      .def_prop_ro("has_stop_strings", [](const Generator& self) { return self.defaults().stop_strings.has_value(); })
      .def_prop_ro("eos_token_ids",
                   [](const Generator& self) { return self.defaults().eos_token_id.value_or(TokenIds()); })
      .def("follow", [](Generator& self) { return PythonRequest{self.follow()}; })
      .def("close",
           [](Generator& self) {
             std::optional closing(std::move(self));
             const WithoutGil released;  // A transport written in Python needs the GIL to shut down.
             closing.reset();
           })
      .def("stats", &Generator::stats)
      .def(
          "check", [](const Generator& self, PythonOptions& options) { options.prepared_for(self).check(); },
          "options"_a)
      .def(
          "warnings", [](const Generator& self, const PythonOptions& options) { return self.warnings(options.given); },
          "options"_a)
      .def(
          "submit",
          [](Generator& self, const nb::list& prompt, PythonOptions& options, bool drops_first_space,
             const Grammar* grammar) {
            OutputRules rules{drops_first_space, grammar == nullptr ? nullptr : grammar->start};
            return PythonRequest{options.prepared_for(self).submit(to_token_ids(prompt, self), std::move(rules))};
          },
          "prompt"_a, "options"_a, nb::kw_only(), "drops_first_space"_a = false, "grammar"_a = nb::none())
      .def(
          "score",
          [](Generator& self, const nb::list& tokens, std::optional<int64_t> first, int64_t top_logprobs,
             const std::string& cache_salt, const std::optional<std::string>& adapter) {
            return PythonRequest{
                self.submit_scoring(to_token_ids(tokens, self), first, {top_logprobs, cache_salt, adapter})};
          },
          "tokens"_a, "first"_a.none(), "top_logprobs"_a = 0, "cache_salt"_a = "", "adapter"_a = nb::none());
}

}  // namespace plait::python
