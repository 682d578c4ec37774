#include "plait/generate/engine/runner.h"

#include "plait/generate/tuning/tuning.h"

namespace plait {
namespace {

constexpr int64_t kFewTokens = 16;

}  // namespace

std::span<const Choice> Runner::run(const Step& step, ComputeMasks compute_masks, const TensorView& hidden) {
  const UploadedStep uploaded = uploader_.upload(step, hidden);
  choices_.resize(step.choices());
  const auto choices = device_choices_.array<Choice>(choices_.size());
  backend_.copy_pages(model_.state.data, model_.state.page_bytes, uploaded.copies);
  const bool encodes = !step.encoder.tokens.empty();
  const bool has_masks = step.has_masks();
  const auto compute = [&] {
    const TensorView outputs = decode(uploaded);
    choose(uploaded, outputs, has_masks ? upload(compute_masks()) : std::span<const uint32_t>(), choices);
  };
  // Steps that only decode recur with the same shape, as do a draft's that catch up on a few tokens. So the back end
  // may replay them, unless the host has work between their kernels.
  const bool is_short = step.tokens() == std::ssize(step.output_rows) || step.tokens() <= kFewTokens;
  const bool recurs = !encodes && !has_masks && !on_logits && is_short;
  group_.run_step(recurs ? uploader_.shape() : TensorParallelGroup::Shape(), [&](TensorParallelGroup::Shape shape) {
    if (encodes) encode(uploaded);
    shape.empty() ? compute() : group_.repeat(backend_, shape, compute);
    backend_.read_back(choices_.data(), choices.data(), static_cast<int64_t>(choices.size_bytes()));
  });
  // A replay leaves the hidden states where the last step did, since an allocation would have ruled it out.
  hidden_.shape[0] = keeps_all_rows_ ? step.tokens() : std::ssize(step.output_rows);
  return choices_;
}

std::span<const uint32_t> Runner::upload(std::span<const uint32_t> masks) {
  const auto uploaded = device_masks_.array<uint32_t>(masks.size());
  backend_.copy(uploaded.data(), masks.data(), static_cast<int64_t>(masks.size_bytes()));
  return uploaded;
}

/// Encodes the sources, and lets the decoder cache what it needs of them.
void Runner::encode(const UploadedStep& step) {
  StateMemory pages = model_.encoder_state;
  pages.data =
      encoder_pages_.array<std::byte>(step.encoder.groups.front().block_table.size() * pages.page_bytes).data();
  const TensorView encoded = pass_.run(network_.encoder.value(), step.encoder, pages);
  pass_.read_source(network_.decoder, step.decoder, model_.state, encoded);
}

/// The final hidden state of each of the step's output rows.
TensorView Runner::output_rows(const UploadedStep& step) {
  if (!keeps_all_rows_) return hidden_ = pass_.run(network_.decoder, step.decoder, model_.state, step.outputs);
  hidden_ = pass_.run(network_.decoder, step.decoder, model_.state);
  const TensorView out = output_rows_.matrix(std::ssize(step.outputs.rows), hidden_.width());
  backend_.gather({hidden_, step.outputs.rows, out});
  return out;
}

/// The head's input for each of the step's output rows.
TensorView Runner::decode(const UploadedStep& step) {
  const TensorView hidden = output_rows(step);
  const auto& transform = network_.head_transform;
  if (!transform) return hidden;
  const TensorView transformed = transformed_.matrix(hidden.shape[0], transform->dense.weights.outputs);
  pass_.scratch().reset();
  const TensorView dense = pass_.project(transform->dense, hidden, transform->activation);
  if (transform->norm) {
    backend_.norm(transform->norm->args(dense, transformed));
  } else {
    backend_.widen(dense, transformed);
  }
  return transformed;
}

void Runner::choose(const UploadedStep& step, const TensorView& hidden, std::span<const uint32_t> masks,
                    std::span<Choice> choices) {
  const int64_t parts = ceil_div(hidden.shape[0], kLogitRows);
  for (int64_t part = 0; part < parts; ++part) {
    const Interval rows = share(hidden.shape[0], parts, part);
    const TensorView logits = logits_of(hidden.slice(0, rows.begin, rows.size()), step.vocabulary);
    if (choices.empty()) continue;
    if (network_.logit_softcap) backend_.softcap(logits, *network_.logit_softcap);
    if (on_logits) on_logits(logits);
    backend_.select({.logits = logits,
                     .selections = step.selections.subspan(rows.begin, rows.size()),
                     .edits = step.edits,
                     .choices = choices,
                     .masks = masks});
  }
}

/// Only rank 0 gets the logits.
TensorView Runner::logits_of(const TensorView& hidden, int64_t kept_tokens) {
  Scratch& scratch = pass_.scratch();
  scratch.reset();
  if (kept_tokens > 0) {
    Linear head = network_.head;
    head.weights.outputs = kept_tokens;
    return pass_.project(head, hidden);
  }
  if (group_.alone()) return pass_.project(network_.head, hidden);
  const auto [rank, ranks] = group_.shard();
  const int64_t rows = hidden.shape[0];
  const int64_t vocabulary = network_.decoder.vocabulary;
  const TensorView blocks = scratch.next().matrix((rank == 0 ? ranks : 1) * rows, ceil_div(vocabulary, ranks));
  const auto block = [&](int64_t index, int64_t width) {
    return blocks.slice(0, index * rows, rows).slice(1, 0, width);
  };
  pass_.matmul(tuned_matmul(network_.head, hidden, block(0, network_.head.weights.outputs)));
  group_.gather(blocks.slice(0, 0, rows));
  if (rank > 0) return {};
  const TensorView logits = scratch.next().matrix(rows, vocabulary);
  for (int64_t peer = 0; peer < ranks; ++peer) {
    const Portion tokens = WeightShard{peer, ranks}.of(vocabulary);
    backend_.widen(block(peer, tokens.size()), logits.slice(1, tokens.begin, tokens.size()));
  }
  return logits;
}

}  // namespace plait
