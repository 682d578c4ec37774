#include "plait/generate/engine/model.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "plait/core/check.h"
#include "plait/core/integers.h"
#include "plait/core/numa.h"
#include "plait/core/system.h"
#include "plait/core/threads.h"
#include "plait/generate/checkpoint/checkpoint.h"
#include "plait/generate/engine/model_adapters.h"
#include "plait/generate/engine/model_state.h"
#include "plait/generate/engine/working_memory.h"
#include "plait/generate/models/families.h"
#include "plait/generate/tuning/tuning.h"

namespace plait {
namespace {

constexpr int64_t kMaxStepSize = 65536;
/// Slots are numbered in 32 bits, and each page has a little bookkeeping.
constexpr int64_t kMaxPages = int64_t{1} << 20;
constexpr int64_t kCommittedBytesForBeams = 1024 * kMiB;

void check_options(const GeneratorOptions& options) {
  const auto within = [](const char* name, int64_t value, int64_t most) {
    require(1 <= value && value <= most, name, " must be from 1 to ", most, ", got ", value);
  };
  within("threads", options.threads.value_or(1), kMaxThreads);
  within("max_batch_size", options.max_batch_size, kMaxStepSize);
  within("prefill_chunk", options.prefill_chunk, kMaxStepSize);
  require(options.max_pause.value_or(1) > 0, "max_pause must be above 0, got ", options.max_pause.value_or(1));
  require(!options.draft_model || !options.drafts_with_mtp, "draft_model conflicts with drafts_with_mtp: set only one");
}

template <class Choices, class Choice>
void require_supported(const Backend& backend, const char* option, const Choices& choices, const Choice& given) {
  require(std::ranges::count(choices, given) > 0, option, " must be ", join(choices.first(choices.size() - 1)), " or ",
          choices.back(), " on a ", device_kind(backend.device), ", got ", given);
}

void check_for_backend(const GeneratorOptions& options, const Backend& backend, const TensorParallelGroup& group) {
  require_supported(backend, "weight_dtype", backend.weight_formats,
                    format_of(options.weight_dtype.value_or(DType::f32)));
  require_supported(backend, "kv_dtype", backend.kv_dtypes, options.kv_dtype.value_or(DType::f32));
  require(group.alone() || !options.drafts_with_mtp,
          "a model that drafts with its MTP head cannot be split among ranks");
}

/// What to try if the weights do not fit.
std::string_view narrower_than(DType weights, const Backend& backend) {
  if (std::ranges::count(backend.weight_formats, kInt4Weights) == 0)
    return weights == DType::f32 ? "; bf16 weights need half" : "";
  return weights == DType::int4 ? "" : "; a narrower weight type, such as int4, needs less";
}

DType default_kv_dtype(DType weights, DType stored) {
  if (is_float(weights)) return weights;
  return stored == DType::bf16 ? DType::bf16 : DType::f16;
}

int64_t max_source_positions(const Network& network) { return network.encoder ? network.encoder->max_positions : 0; }

/// The bytes that this rank may still take.
struct Headroom {
  int64_t memory;
  int64_t address_space;

  int64_t least() const { return std::min(memory, address_space); }
};

Headroom find_headroom(const Backend& backend, const TensorParallelGroup& group) {
  if (!backend.shares_host_memory) return {backend.available_memory(), std::numeric_limits<int64_t>::max()};
  const Machine machine;
  return {machine.free_memory() / group.on_this_host(), machine.free_address_space()};
}

int64_t selection_bytes(const Model& model, const GeneratorOptions& options) {
  const int64_t logits = std::min(options.max_batch_size, kMaxBeams) * model.network.decoder.vocabulary;
  return logits * model.backend.select_bytes_per_logit;
}

int64_t count_kv_pages(const Model& model, const GeneratorOptions& options, Headroom headroom, int64_t needed) {
  const int64_t spare_memory = std::max<int64_t>(headroom.least() - needed - selection_bytes(model, options), 0);
  const StateLayout& layout = model.layout;
  const int64_t page_bytes = layout.page_bytes;
  if (const auto budget = options.kv_memory) {
    const int64_t least = layout.most_pages(1) * page_bytes;
    require(*budget >= least, "kv_memory must hold one token's pages, of ", least, " bytes, got ", *budget);
    require<OutOfMemoryError>(*budget <= spare_memory, "kv_memory of ", ByteCount{*budget}, " does not fit in the ",
                              ByteCount{spare_memory}, " of memory that the weights leave",
                              model.backend.shares_host_memory ? "" : " beside a step of prefill_chunk tokens");
    return std::min(*budget / page_bytes, kMaxPages);
  }
  // A sequence may also need a copy of a shared page in each group, and a page for its guesses.
  const int64_t sequence_pages = layout.most_pages(model.network.decoder.max_positions) +
                                 layout.source_pages(max_source_positions(model.network)) +
                                 2 * std::ssize(layout.groups) + layout.resume_pages();
  const int64_t batch_pages = options.max_batch_size * sequence_pages;
  // All beams of a request hold pages, even if they outnumber a batch. But on a GPU, unused pages cost memory too.
  int64_t beam_pages = kMaxBeams * sequence_pages;
  if (!model.backend.commits_memory_on_write) beam_pages = std::min(beam_pages, kCommittedBytesForBeams / page_bytes);
  // Threads' stacks and heaps take much more address space than memory, and the threads have yet to start.
  const int64_t share = std::min(spare_memory / 2, (headroom.address_space - needed) / 4);
  return std::clamp<int64_t>(share / page_bytes, 1, std::min(std::max(batch_pages, beam_pages), kMaxPages));
}

/// A draft's cache holds as many tokens as its target's, if a third of the memory that that one leaves has room.
int64_t count_draft_pages(const Model& draft, const GeneratorOptions& options, Headroom headroom, int64_t needed,
                          const Model& target) {
  const int64_t token_pages = target.kv_pages / std::max<int64_t>(target.layout.count(StateKind::tokens), 1);
  const int64_t as_many_tokens = (token_pages + 2) * std::ssize(draft.layout.groups);
  const int64_t untouched = draft.backend.commits_memory_on_write ? target.kv_memory.size() : 0;
  const int64_t spare_memory = headroom.least() - needed - untouched;
  return std::clamp<int64_t>(spare_memory / 3 / draft.layout.page_bytes, 1,
                             std::min(count_kv_pages(draft, options, headroom, needed), as_many_tokens));
}

/// The type of the decoder's first matrix.
DType weight_dtype_of(Network& network) {
  std::optional<DType> first;
  network.decoder.sublayers.front().block->for_each_linear([&](const Linear& linear, MatmulUse) {
    if (!first) first = reported_dtype(linear.weights.format);
  });
  return first.value();
}

int64_t max_context(const Model& model) {
  // A sequence's last token is never cached, so the first number of cached tokens that does not fit is the answer.
  const auto cached = std::views::iota(int64_t{0}, model.network.decoder.max_positions);
  const auto fits = [&](int64_t tokens) { return model.layout.most_pages(tokens) <= model.kv_pages; };
  return std::ranges::partition_point(cached, fits) - cached.begin();
}

ModelInfo summarise(Model& model, const Family& family, DType weight_dtype) {
  const Backend& backend = model.backend;
  ModelInfo info{
      .family = std::string(family.model_type),
      .vocab_size = model.network.decoder.vocabulary,
      .max_positions = model.network.decoder.max_positions,
      .max_source_positions = max_source_positions(model.network),
      .weight_dtype = weight_dtype,
      .kv_dtype = model.state.kv_dtype,
      .threads = model.stream.threads,
      .weight_bytes = model.weight_memory.size(),
      .kv_bytes_per_token = model.layout.count(StateKind::tokens) * model.layout.page_bytes / backend.page_tokens,
      .kv_memory = model.kv_memory.size(),
      .max_context = max_context(model)};
  model.network.for_each_linear([&](const Linear& linear, MatmulUse use) {
    const PackedMatrix& matrix = linear.weights;
    int64_t bytes = backend.packed_bytes(matrix);
    for (const PackedMatrix& further : linear.further_weights) bytes += backend.packed_bytes(further);
    if (use != MatmulUse::source) info.step_bytes += linear.uses * bytes;
    if (use == (model.network.encoder ? MatmulUse::source : MatmulUse::token)) {
      info.layer_weights += linear.uses * matrix.inputs * linear.outputs() * (matrix.gated ? 2 : 1);
    }
  });
  return info;
}

void require_same(const char* name, int64_t value, TensorParallelGroup& group) {
  const int64_t least = group.least(value);
  require(least == -group.least(-value), "all ranks must have the same ", name);
}

/// Ranks with different checkpoints or types would compute nonsense together.
void compare_across_ranks(int64_t checkpoint, DType weight_dtype, DType kv_dtype, TensorParallelGroup& group) {
  require_same("checkpoint", checkpoint, group);
  require_same("weight_dtype", static_cast<int64_t>(weight_dtype), group);
  require_same("kv_dtype", static_cast<int64_t>(kv_dtype), group);
}

/// Any thread may take any part of a matmul, so no node is nearer than another to a weight's readers.
void spread_over_nodes(const Model& model) {
  const std::vector<int> nodes = Machine().numa_nodes();
  if (!model.backend.shares_host_memory || nodes.size() < 2 || model.stream.threads == 1) return;
  interleave(model.weight_memory, nodes);
  interleave(model.kv_memory, nodes);
}

/// What to load of a checkpoint: by default its model, to run alone.
struct ModelPart {
  MatrixList* list = nullptr;
  const Model* drafts_for = nullptr;
  bool is_mtp_head = false;  // Of the model that it drafts for.
};

Network describe_part(const Family& family, const Json& config, Weights& weights, const ModelPart& part) {
  if (!part.is_mtp_head) return family.describe(config, weights);
  require(family.describe_mtp != nullptr, "drafting with an MTP head needs Qwen3.5 or Qwen3-Next, got a ",
          family.model_type, " model");
  const Network& target = part.drafts_for->network;
  Network head = family.describe_mtp(config, weights);
  head.decoder.vocabulary = target.decoder.vocabulary;
  head.decoder.embeddings.tokens = target.decoder.embeddings.tokens;
  head.head = {.weights = target.head.weights};
  return head;
}

Model load_shard(const std::filesystem::path& folder, const GeneratorOptions& options, const Backend& backend,
                 const Stream& stream, TensorParallelGroup& group, const ModelPart& part) {
  const Checkpoint checkpoint(folder);
  const TextModel text_model = find_text_model(checkpoint.config());
  const Family& family = text_model.family;
  Adapters adapters;
  open_adapters(options, backend, adapters);
  const Json config = with_vocabulary_of(adapters.merged, text_model.config);
  const auto tensors = checkpoint.open_tensors();
  const FormatChoice formats = choose_formats(options.weight_dtype, backend);

  Weights dry_run(backend, *tensors, adapters, formats, group.shard());
  dry_run.list_matrices(part.list);
  Network outline = describe_part(family, config, dry_run, part);
  check_adapters(adapters, outline);
  const DType weight_dtype = options.weight_dtype.value_or(weight_dtype_of(outline));
  const auto working_for = [&](int64_t prefill_chunk) {
    return working_bytes(outline, prefill_chunk + options.max_batch_size, backend, group.shard().ranks);
  };
  const int64_t working = working_for(options.prefill_chunk);
  // A draft must also leave what its target has yet to allocate.
  const bool shares_gpu = part.drafts_for != nullptr && !backend.shares_host_memory;
  const int64_t needed = dry_run.bytes() + working + (shares_gpu ? part.drafts_for->working_bytes : 0);
  const Headroom headroom = find_headroom(backend, group);
  const int64_t available = headroom.least();
  require<OutOfMemoryError>(needed <= available, "the model needs ", ByteCount{needed}, " of ",
                            backend.shares_host_memory ? "" : concat(device_kind(backend.device), ' '), "memory as ",
                            weight_dtype, ", but ", ByteCount{available}, " is available",
                            headroom.address_space < headroom.memory ? " under ulimit -v or -d" : "",
                            needed - working + working_for(1) <= available ? "; a smaller prefill_chunk needs less"
                                                                           : narrower_than(weight_dtype, backend));

  Model model{.backend = backend,
              .stream = stream,
              .defaults = Defaults(checkpoint.generation_options(), outline.decoder.vocabulary,
                                   outline.encoder.has_value(), outline.tokens),
              .network = std::move(outline),
              .working_bytes = working};
  const DType kv_dtype = options.kv_dtype.value_or(default_kv_dtype(weight_dtype, dry_run.stored_dtype()));
  if (!group.alone())
    compare_across_ranks(checkpoint.fingerprint(*tensors, sample_of(adapters)), weight_dtype, kv_dtype, group);
  const bool for_one_step = part.list != nullptr && part.list->streams_layers;
  place_state(model, kv_dtype, options.prefill_chunk, for_one_step, group);
  model.kv_pages = part.drafts_for != nullptr ? count_draft_pages(model, options, headroom, needed, *part.drafts_for)
                                              : group.least(count_kv_pages(model, options, headroom, needed));
  model.kv_memory = backend.allocate(model.kv_pages * model.layout.page_bytes);
  model.state.data = model.kv_memory.data();

  const auto report = [&](int64_t done) {
    if (options.on_progress) options.on_progress(done, dry_run.bytes());
  };
  model.weight_memory = backend.allocate(dry_run.bytes());
  spread_over_nodes(model);
  Weights weights(backend, *tensors, adapters, formats, group.shard(), model.weight_memory.data(), report);
  weights.list_matrices(part.list);
  with_threads(stream.threads, [&] { model.network = describe_part(family, config, weights, part); });
  report(dry_run.bytes());
  place_state(model, kv_dtype, options.prefill_chunk, for_one_step, group);  // The new blocks get the same places.
  const Tuning tuning(backend, model.stream);
  model.network.for_each_linear([&](Linear& linear, MatmulUse) { linear.variants = tuning.find(linear.weights); });
  for (const auto& [name, place] : options.adapters) model.adapter_names.push_back(name);
  model.info = summarise(model, family, weight_dtype);
  group.least(0);  // No rank starts before all have loaded.
  return model;
}

int choose_gpu(const GeneratorOptions& options, const Backend& backend, TensorParallelGroup& group,
               const ModelPart& part) {
  if (part.drafts_for != nullptr) return part.drafts_for->stream.gpu;
  const bool is_named = backend.shares_host_memory || options.device.find(':') != std::string::npos;
  return is_named ? parse_device(options.device).gpu : group.usual_gpu();
}

Model load_part(const std::filesystem::path& folder, const GeneratorOptions& options, TensorParallelGroup& group,
                const ModelPart& part) {
  std::optional<Model> model;
  group.together([&] {
    check_options(options);
    const Backend& backend = find_backend(parse_device(options.device).device);
    check_for_backend(options, backend, group);
    require_same("device type", static_cast<int64_t>(backend.device), group);
    const int64_t threads = options.threads.value_or(std::max<int64_t>(default_threads() / group.on_these_cpus(), 1));
    const Stream stream{.threads = static_cast<int>(threads), .gpu = choose_gpu(options, backend, group, part)};
    const auto load = [&] {
      if (!backend.shares_host_memory) group.connect_gpus(backend);
      model.emplace(load_shard(folder, options, backend, stream, group, part));
    };
    // Worker threads would only spin while the checkpoint is checked and ranks wait for each other.
    backend.uses_host_threads ? load() : backend.run(stream, load);
  });
  return std::move(model).value();
}

}  // namespace

Model load_model(const std::filesystem::path& folder, const GeneratorOptions& options, TensorParallelGroup& group,
                 MatrixList* list) {
  return load_part(folder, options, group, {.list = list});
}

Model load_draft(const std::filesystem::path& folder, const GeneratorOptions& options, const Model& target) {
  TensorParallelGroup alone;
  return load_part(folder, options, alone, {.drafts_for = &target});
}

Model load_mtp_head(const std::filesystem::path& folder, const GeneratorOptions& options, const Model& target) {
  TensorParallelGroup alone;
  return load_part(folder, options, alone, {.drafts_for = &target, .is_mtp_head = true});
}

}  // namespace plait
