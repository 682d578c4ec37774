#pragma once

#include "plait/backend/backend.h"

namespace plait::cuda {

void strided_attention(const StridedAttentionArgs& args);
void strided_attention_backward(const StridedAttentionArgs& args, const ops::AttentionGradients& gradients);
void merge_attention(const ops::MergeAttention& call);

constexpr void provide_attention(Backend& table) {
  table.has_dropout = true;
  table.strided_attention = strided_attention;
  table.strided_attention_backward = strided_attention_backward;
  table.merge_attention = merge_attention;
}

}  // namespace plait::cuda
