#include "plait/generate/runner.h"

#include <algorithm>

namespace plait {
namespace {

/// Logits are computed this many rows at a time, which bounds their memory.
constexpr int64_t kLogitRows = 64;

}  // namespace

std::span<const Choice> Runner::run(const Step& step) {
  const int64_t page_bytes = backend_.page_bytes(model_.kv);
  for (const auto [source, destination] : step.copies) {
    backend_.copy(model_.kv.data + destination * page_bytes, model_.kv.data + source * page_bytes, page_bytes);
  }
  choose(step, forward(step));
  return choices_;
}

/// The final hidden state of each of the step's output rows.
TensorView Runner::forward(const Step& step) {
  const int64_t tokens = std::ssize(step.tokens);
  const auto positions = positions_.upload(step.positions);
  Batch batch{slots_.upload(step.slots), sequences_.upload(step.sequences), block_table_.upload(step.block_table)};
  if (const auto& rope = decoder_.rope) {
    batch.rope_table = rope_table_.matrix(tokens, decoder_.head_dim);
    backend_.rope_table({positions, rope->frequencies, rope->magnitude, batch.rope_table});
  }

  TensorView x = residual_.matrix(tokens, decoder_.width);
  backend_.embed({.table = decoder_.token_embeddings, .ids = tokens_.upload(step.tokens), .out = x});
  if (const auto& table = decoder_.position_embeddings) {
    backend_.embed({.table = *table, .ids = positions, .accumulate = true, .out = x});
  }

  for (int64_t index = 0; index < std::ssize(decoder_.layers); ++index) {
    const DecoderLayer& layer = decoder_.layers[index];
    TensorView attended = attend(index, normalise(layer.attention_norm, x), batch);
    if (&layer == &decoder_.layers.back()) {
      // The other rows have now left their keys and values, which is all they were for.
      const auto rows = output_rows_.upload(step.output_rows);
      attended = keep_rows(rows, attended, wide_);
      x = keep_rows(rows, x, output_residual_);
    }
    add_projection(layer.attention.out, attended, x);
    const auto& [up, activation, down] = layer.feed_forward;
    add_projection(down, project(up, normalise(layer.feed_forward_norm, x), activation, wide_), x);
  }
  return normalise(decoder_.final_norm, x);
}

TensorView Runner::attend(int64_t layer, const TensorView& x, const Batch& batch) {
  const SelfAttention& attention = decoder_.layers[layer].attention;
  const int64_t heads = decoder_.heads;
  const int64_t kv_heads = decoder_.kv_heads;
  const TensorView qkv = project(attention.qkv, x, Activation::none, wide_).split_last(decoder_.head_dim);
  const TensorView queries = qkv.slice(1, 0, heads);
  const TensorView keys = qkv.slice(1, heads, kv_heads);
  const TensorView values = qkv.slice(1, heads + kv_heads, kv_heads);

  if (attention.query_norm) normalise(*attention.query_norm, queries, queries);
  if (attention.key_norm) normalise(*attention.key_norm, keys, keys);
  if (batch.rope_table) backend_.rope({qkv.slice(1, 0, heads + kv_heads), batch.rope_table});
  backend_.store_kv({.keys = keys, .values = values, .slots = batch.slots, .pages = model_.kv, .layer = layer});

  const TensorView out = narrow_.matrix(x.shape[0], heads * decoder_.head_dim);
  backend_.attention({.queries = queries,
                      .pages = model_.kv,
                      .layer = layer,
                      .sequences = batch.sequences,
                      .block_table = batch.block_table,
                      .scale = attention.scale,
                      .window = attention.window,
                      .out = out.split_last(decoder_.head_dim)});
  return out;
}

void Runner::choose(const Step& step, const TensorView& hidden) {
  choices_.resize(step.selections.size());
  if (choices_.empty()) return;
  const auto selections = selections_.upload(step.selections);
  const auto edits = edits_.upload(step.edits);
  const auto choices = device_choices_.array<Choice>(choices_.size());
  for (int64_t first = 0; first < hidden.shape[0]; first += kLogitRows) {
    const int64_t rows = std::min(kLogitRows, hidden.shape[0] - first);
    backend_.select({.logits = project({decoder_.head}, hidden.slice(0, first, rows), Activation::none, wide_),
                     .selections = selections.subspan(first, rows),
                     .edits = edits,
                     .choices = choices.subspan(first, rows)});
  }
  backend_.copy(choices_.data(), choices.data(), static_cast<int64_t>(choices.size_bytes()));
}

TensorView Runner::normalise(const Norm& norm, const TensorView& x, const TensorView& out) const {
  backend_.norm(
      {.x = x, .gain = norm.gain, .bias = norm.bias, .centred = norm.centred, .epsilon = norm.epsilon, .out = out});
  return out;
}

TensorView Runner::normalise(const Norm& norm, const TensorView& x) {
  return normalise(norm, x, narrow_.matrix(x.shape[0], x.shape[1]));
}

TensorView Runner::project(const Linear& linear, const TensorView& x, Activation activation, Workspace& memory) const {
  const TensorView out = memory.matrix(x.shape[0], linear.weights.outputs);
  backend_.matmul({.x = x, .weights = linear.weights, .bias = linear.bias, .activation = activation, .out = out});
  return out;
}

void Runner::add_projection(const Linear& linear, const TensorView& x, const TensorView& residual) const {
  backend_.matmul({.x = x, .weights = linear.weights, .bias = linear.bias, .residual = residual, .out = residual});
}

TensorView Runner::keep_rows(std::span<const int32_t> rows, const TensorView& x, Workspace& memory) const {
  const TensorView out = memory.matrix(std::ssize(rows), x.shape[1]);
  backend_.gather({x, rows, out});
  return out;
}

}  // namespace plait
