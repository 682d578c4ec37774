#pragma once

#include "plait/backend/cuda/kernels/vector_view.h"

namespace plait::cuda {

/// Queries, keys, values, results or their gradients: [sequence or page, position, head, channel]
struct AttentionOperand : VectorView {
  using VectorView::load;
  using VectorView::VectorView;

  constexpr bool has_vector_at(int channel) const { return aligned && channel + kVectorSize <= width; }
  constexpr bool has_only_vectors() const { return aligned && width % kVectorSize == 0; }

  /// Channels beyond the width read as zeros, and so does a null row.
  template <class T>
  PLAIT_DEVICE FloatVector load(const T* row, int channel) const {
    if (row != nullptr && has_vector_at(channel)) return load_vector(row + channel);
    FloatVector vector{};
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i) {
      if (row != nullptr && channel + i < width) vector[i] = widened(row[(channel + i) * step]);
    }
    return vector;
  }
};

/// The channels of one head of one token. The default row is absent, and reads as zeros.
struct OperandRow {
  /// Null if it is absent. Keys and values are stored alike, so a key's row also locates its value.
  template <class T>
  PLAIT_DEVICE const T* address_in(const AttentionOperand& alike) const {
    return tensor != nullptr ? &alike(outer, place, head).as<T>() : nullptr;
  }

  PLAIT_DEVICE bool has(int channel) const { return tensor != nullptr && channel < tensor->width; }

  PLAIT_DEVICE FloatVector load(int channel) const {
    return has(channel) ? tensor->load(channel, outer, place, head) : FloatVector{};
  }

  const AttentionOperand* tensor = nullptr;
  int64_t outer = 0;
  int64_t place = 0;
  int64_t head = 0;
};

}  // namespace plait::cuda
