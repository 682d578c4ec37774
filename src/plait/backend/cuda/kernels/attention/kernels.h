#pragma once

#include "plait/backend/backend.h"

namespace plait::cuda {

void strided_attention(const StridedAttentionArgs& args);
void merge_attention(const ops::MergeAttention& call);

constexpr void provide_attention(Backend& table) {
  table.strided_attention = strided_attention;
  table.merge_attention = merge_attention;
}

}  // namespace plait::cuda
