#pragma once

#include "plait/backend/backend.h"

namespace plait::cuda {

void rope_table(const RopeTableArgs& args);
void rope(const ops::Rope& call);
void rope_backward(const ops::Rope& call, const ops::RopeGradients& gradients);
void short_convolution(const ShortConvolutionArgs& args);
void delta_rule(const DeltaRuleArgs& args);
void low_rank(const LowRankArgs& args);
void select(const SelectArgs& args);

bool running_sums(const TensorView& x, const TensorView& out);
void jagged_to_dense(const ops::Jagged& call);
void dense_to_jagged(const ops::Jagged& call);
void copy_many(std::span<const ByteCopy> copies);

constexpr void provide_sequences(Backend& table) {
  table.rope_table = rope_table;
  table.rope = rope;
  table.rope_backward = rope_backward;
  table.short_convolution = short_convolution;
  table.delta_rule = delta_rule;
  table.low_rank = low_rank;
  table.select = select;
  // A step's logits and three working copies of them, each with room to double, and a byte for their summaries.
  table.select_bytes_per_logit = 2 * 4 * sizeof(float) + 1;
  table.running_sums = running_sums;
  table.jagged_to_dense = jagged_to_dense;
  table.dense_to_jagged = dense_to_jagged;
  table.copy_many = copy_many;
}

}  // namespace plait::cuda
