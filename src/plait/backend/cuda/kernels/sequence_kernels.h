#pragma once

#include "plait/backend/backend.h"

namespace plait::cuda {

void rope_table(const RopeTableArgs& args);
void rope(const ops::Rope& call);
void short_convolution(const ShortConvolutionArgs& args);
void select(const SelectArgs& args);

constexpr void provide_sequences(Backend& table) {
  table.rope_table = rope_table;
  table.rope = rope;
  table.short_convolution = short_convolution;
  table.select = select;
  // A step's logits and three working copies of them, each with room to double.
  table.select_bytes_per_logit = 2 * 4 * sizeof(float);
}

}  // namespace plait::cuda
