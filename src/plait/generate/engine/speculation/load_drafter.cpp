#include "plait/generate/engine/speculation/load_drafter.h"

#include <algorithm>

#include "plait/core/check.h"
#include "plait/generate/engine/speculation/draft_model.h"
#include "plait/generate/engine/speculation/mtp_head.h"

namespace plait {
namespace {

void require_plain_decoder(const Model& model, std::string_view role) {
  require(!model.network.encoder && !model.network.bidirectional_prompt,
          "draft_model needs models that only decode, but the ", role, " is a ", model.info.family, " model");
}

GeneratorOptions options_for_draft(const GeneratorOptions& given, const Model& target) {
  // A draft changes no result, so its weights are as narrow as they can be.
  const bool has_int4 = std::ranges::count(target.backend.weight_formats, kInt4Weights) > 0;
  GeneratorOptions options{.weight_dtype = has_int4 ? std::optional(DType::int4) : given.weight_dtype,
                           .kv_dtype = given.kv_dtype,
                           .device = given.device,
                           .threads = target.stream.threads,
                           .max_batch_size = given.max_batch_size,
                           .prefill_chunk = given.prefill_chunk};
  if (given.on_progress) {  // It may throw to give up.
    options.on_progress = [&, done = target.info.weight_bytes](int64_t, int64_t) { given.on_progress(done, done); };
  }
  return options;
}

}  // namespace

std::unique_ptr<Drafter> load_drafter(const std::filesystem::path& folder, const GeneratorOptions& options,
                                      const Model& target, Runner& target_runner, const WeightShard& shard) {
  if ((!options.draft_model && !options.drafts_with_mtp) || shard.rank > 0) return nullptr;
  require_plain_decoder(target, "target");
  GeneratorOptions own = options_for_draft(options, target);
  if (options.draft_model) {
    Model draft = load_draft(*options.draft_model, own, target);
    require_plain_decoder(draft, "draft");
    return std::make_unique<DraftModel>(std::move(draft), target, options);
  }
  own.weight_dtype = options.weight_dtype;  // It is too small a part of a guess's cost to be worth a loss of accuracy.
  return std::make_unique<MtpHead>(load_mtp_head(folder, own, target), target, target_runner, options);
}

}  // namespace plait
