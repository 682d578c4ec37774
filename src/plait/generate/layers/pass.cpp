#include "plait/generate/layers/pass.h"

#include <algorithm>

#include "plait/generate/tuning/tuning.h"

namespace plait {

TensorView Pass::run(const Stack& stack, const DeviceBatch& batch, const StateMemory& memory,
                     const std::optional<OutputRows>& outputs) {
  batch_ = batch;
  memory_ = memory;
  tables_.clear();
  table_memory_.reset();
  scratch_.reset();
  pending_matmul_.reset();
  part_output_ = per_layer_inputs_ = {};
  // Rows that are not output are needed only until the last block has cached their state.
  outputs_ = outputs.value_or(OutputRows());
  last_for_all_rows_ = nullptr;
  for (const Sublayer& sublayer : stack.sublayers) {
    if (outputs && !sublayer.state.empty() && !sublayer.state_owner) last_for_all_rows_ = &sublayer;
  }

  embed(stack);
  TensorView parallel_input;
  for (const Sublayer& sublayer : stack.sublayers) {
    sublayer_ = &sublayer;
    if (sublayer.is_parallel) run_pending_matmul();
    const TensorView input =
        sublayer.is_parallel ? parallel_input : read_stream(sublayer.norm_before, normalised_memory_);
    if (const Sublayer* next = &sublayer + 1; &sublayer != &stack.sublayers.back() && next->is_parallel) {
      parallel_input = next->norm_before ? read_stream(next->norm_before, parallel_memory_) : input;
    }
    run_sublayer(input);
    if (stream_.shape[0] == 0) break;  // No row is output.
  }
  stack.final_norm ? normalise(stack.final_norm->args(stream_, stream_)) : run_pending_matmul();
  return stream_;
}

void Pass::read_source(const Stack& decoder, const DeviceBatch& batch, const StateMemory& memory,
                       const TensorView& encoded) {
  batch_ = batch;
  memory_ = memory;
  for (const Sublayer& sublayer : decoder.sublayers) {
    sublayer_ = &sublayer;
    scratch_.reset();
    sublayer.block->read_source(*this, encoded);
  }
}

void Pass::embed(const Stack& stack) {
  const Embeddings& embeddings = stack.embeddings;
  const auto first_token = static_cast<int32_t>(group_.shard().of(stack.vocabulary).begin);
  stream_ = stream_memory_.matrix(std::ssize(batch_.tokens), stack.width);
  const TensorView rows =
      embeddings.projection ? scratch_.next().matrix(stream_.shape[0], stack.embedding_width()) : stream_;
  backend_.embed({.table = embeddings.tokens,
                  .ids = batch_.tokens,
                  .first_row = -first_token,
                  .padding_id = embeddings.padding_id,
                  .scale = embeddings.scale,
                  .out = rows});
  group_.sum(rows);
  if (embeddings.projection) matmul(adapted_matmul(*embeddings.projection, rows, stream_));
  const auto add = [&](const PackedMatrix& table, std::span<const int32_t> ids, int32_t first_row = 0) {
    backend_.embed({.table = table, .ids = ids, .first_row = first_row, .accumulate = true, .out = stream_});
  };
  if (embeddings.positions) add(*embeddings.positions, batch_.positions, embeddings.first_position);
  if (embeddings.token_types) add(*embeddings.token_types, batch_.token_types);
  if (embeddings.roles) add(*embeddings.roles, batch_.roles);
  if (embeddings.norm) normalise(embeddings.norm->args(stream_, stream_));
  if (embeddings.per_layer) embed_per_layer(*embeddings.per_layer, -first_token);
  if (embeddings.hidden_input) join_hidden(*embeddings.hidden_input);
}

void Pass::join_hidden(const HiddenInput& input) {
  const int64_t width = stream_.width();
  const TensorView both = scratch_.next().matrix(stream_.shape[0], 2 * width);
  const TensorView hidden = both.slice(1, width, width);
  backend_.norm(input.token_norm.args(stream_, both.slice(1, 0, width)));
  backend_.gather({batch_.hidden, batch_.hidden_rows, hidden});
  backend_.norm(input.hidden_norm.args(hidden, hidden));
  matmul(adapted_matmul(input.projection, both, stream_));
}

void Pass::embed_per_layer(const PerLayerEmbeddings& embeddings, int32_t first_row) {
  const auto& [table, scale, projection, norm] = embeddings;
  const TensorView out = per_layer_inputs_ = table_memory_.next().matrix(stream_.shape[0], table.inputs);
  const bool projects = group_.shard().is_last();
  if (projects) {
    matmul(adapted_matmul(projection, stream_, out));
    backend_.norm(norm.args(out.split_last(norm.gain.width()), out.split_last(norm.gain.width())));
  }
  backend_.embed({.table = table,
                  .ids = batch_.tokens,
                  .first_row = first_row,
                  .scale = scale,
                  .accumulate = projects,
                  .out = out});
  group_.sum(out);
}

TensorView Pass::read_stream(const std::optional<Norm>& norm, Workspace& memory) {
  const TensorView input = norm ? memory.matrix(stream_.shape[0], stream_.width()) : stream_;
  norm ? normalise(norm->args(stream_, input)) : run_pending_matmul();
  return input;
}

void Pass::run_sublayer(const TensorView& input) {
  scratch_.reset();
  sublayer_->block->run(*this, input);
  if (!group_.alone()) {
    run_pending_matmul();
    group_.sum(output_);
  }

  if (const auto& after = sublayer_->norm_after) {
    NormArgs args = after->args(output_, stream_);
    if (sublayer_->residual == Residual::norm_then_add) args.residual = stream_;
    normalise(args);
  }
  if (sublayer_->stream_scale) {
    run_pending_matmul();
    backend_.gate({stream_, sublayer_->stream_scale});
  }
}

TensorView Pass::run_part(const Block& part, const TensorView& x) {
  const TensorView out = scratch_.next().matrix(x.shape[0], stream_.width());
  const TensorView outer = std::exchange(part_output_, out);
  part.run(*this, x);
  run_pending_matmul();
  part_output_ = outer;
  return out;
}

void Pass::keep_output_rows() {
  stream_ = keep_rows(stream_, kept_stream_memory_);
  if (per_layer_inputs_) per_layer_inputs_ = keep_rows(per_layer_inputs_, table_memory_.next());
  batch_ = {.positions = outputs_.positions,
            .regimes = outputs_.regimes,
            .adapters = outputs_.adapters,
            .own = outputs_.own,
            .groups = batch_.groups};
  tables_.clear();
}

std::pair<TensorView, TensorView> Pass::destination() {
  if (part_output_) return {part_output_, {}};
  if (sublayer_->norm_after && sublayer_->residual == Residual::norm_then_add) {
    output_ = output_memory_.matrix(stream_.shape[0], stream_.width());
    return {output_, {}};
  }
  // The block adds the stream itself, on one rank, since the ranks' outputs are then summed.
  output_ = stream_;
  return {output_, group_.shard().is_last() ? stream_ : TensorView()};
}

void Pass::output(const Linear& linear, const TensorView& inner) {
  const bool drops_rows = sublayer_ == last_for_all_rows_;
  if (drops_rows) keep_output_rows();
  const auto [out, residual] = destination();
  MatmulArgs& args =
      pending_matmul_.emplace(adapted_matmul(linear, drops_rows ? keep_rows(inner, scratch_.next()) : inner, out));
  args.residual = residual;
  if (!linear.is_owner) args.scale = 0;
}

void Pass::output(FunctionRef<void(const TensorView&, const TensorView&)> write) {
  const auto [out, residual] = destination();
  write(out, residual);
}

TensorView Pass::adapted_bias(const Linear& linear, const TensorView& x, const TensorView& expert_ids,
                              const TensorView& row_of) {
  if (linear.adapters.empty() || batch_.adapters.empty()) return linear.bias;
  const int64_t outputs = linear.outputs();
  const TensorView biases = scratch_.next().matrix(x.shape[0], (linear.weights.gated ? 2 : 1) * outputs);
  backend_.low_rank(
      {x, batch_.adapters, linear.adapters, linear.bias ? linear.bias.floats() : nullptr, biases, expert_ids, row_of});
  return biases.split_last(outputs);
}

MatmulArgs Pass::adapted_matmul(const Linear& linear, const TensorView& x, const TensorView& out) {
  MatmulArgs args = tuned_matmul(linear, x, out);
  args.bias = adapted_bias(linear, x);
  return args;
}

void Pass::normalise(const NormArgs& args) {
  if (other_matmul_) run_pending_matmul();
  const auto pending = std::exchange(pending_matmul_, std::nullopt);
  pending ? backend_.matmul_and_norm(*pending, args) : backend_.norm(args);
}

void Pass::run_pending_matmul() {
  if (const auto pending = std::exchange(pending_matmul_, std::nullopt)) matmul(*pending);
}

TensorView Pass::keep_rows(const TensorView& x, Workspace& memory) const {
  const TensorView out = memory.matrix(std::ssize(outputs_.rows), x.width());
  backend_.gather({x, outputs_.rows, out});
  return out;
}

BlockState Pass::state(size_t part) const {
  const StatePlace place = sublayer_->state[part];
  return {{memory_.data + place.offset, memory_.page_bytes, memory_.kv_dtype}, batch_.groups[place.group]};
}

TensorView Pass::project(const Linear& linear, const TensorView& x, Activation activation) {
  const MatmulArgs whole = adapted_matmul(linear, x, scratch_.next().matrix(x.shape[0], linear.outputs()));
  int64_t first = 0;
  const auto multiply = [&](const PackedMatrix& matrix) {
    MatmulArgs args = whole;
    args.weights = matrix;
    args.activation = activation;
    args.out = whole.out.slice(1, first, matrix.outputs);
    if (whole.bias) args.bias = whole.bias.slice(whole.bias.rank - 1, first, matrix.outputs);
    matmul(args);
    first += matrix.outputs;
  };
  multiply(linear.weights);
  std::ranges::for_each(linear.further_weights, multiply);
  return whole.out;
}

TensorView Pass::normalised(const std::optional<Norm>& norm, const TensorView& x) {
  if (!norm) return x;
  const TensorView out = scratch_.next().matrix(x.shape[0], x.width());
  backend_.norm(norm->args(x, out));
  return out;
}

TensorView Pass::shared_table(const void* key, int64_t width, FunctionRef<void(const TensorView&)> fill) {
  const auto found = std::ranges::find(tables_, key, &decltype(tables_)::value_type::first);
  if (found != tables_.end()) return found->second;
  const TensorView table = table_memory_.next().matrix(std::ssize(batch_.positions), width);
  fill(table);
  tables_.emplace_back(key, table);
  return table;
}

}  // namespace plait
