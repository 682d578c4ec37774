#pragma once

// The arguments of the operators' kernels, where they differ from the public descriptions in operators/.

#include <cstdint>
#include <cstring>
#include <span>

#include "plait/backend/operators/attention.h"
#include "plait/backend/operators/hstu.h"
#include "plait/backend/operators/jagged.h"
#include "plait/backend/operators/matmul.h"
#include "plait/backend/operators/rope.h"
#include "plait/backend/operators/routing.h"
#include "plait/core/integers.h"

namespace plait {

/// An element of an int32 or int64 tensor in host memory, this many elements from its start.
inline int64_t index_at(const TensorView& indices, int64_t offset) {
  if (indices.dtype == DType::int32) return static_cast<const int32_t*>(indices.data)[offset];
  return static_cast<const int64_t*>(indices.data)[offset];
}

inline int64_t index_of(const TensorView& indices, int64_t i, int64_t j = 0) {
  return index_at(indices, i * indices.strides[0] + j * indices.strides[1]);
}

/// The bytes from a tensor's lowest element to the end of its highest, counted from its `data`.
inline Interval footprint(const TensorView& tensor) {
  if (tensor.size() == 0) return {};
  Interval elements{0, 1};
  for (int axis = 0; axis < tensor.rank; ++axis)
    (tensor.strides[axis] < 0 ? elements.begin : elements.end) += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return {elements.begin * bit_width(tensor.dtype) / 8, elements.end * bit_width(tensor.dtype) / 8};
}

/// One sequence of a call to attention. A place is an index along the second axis of q, or of k and v.
struct StridedSequence {
  Interval query_places;  // The places whose outputs this sequence writes, padding included.
  Interval key_places;
  Interval queries;  // The live places: those that are not padding.
  Interval keys;
  // Query i sees keys [i + visible.begin, i + visible.end), and the first `prefix` keys. Both count the shared keys.
  Interval visible;
  int64_t prefix = 0;
  int64_t alibi_shift = 0;  // The distance from query i to key j is |i + alibi_shift - j|.

  // For HSTU:
  Interval tail;               // The places in `k_tail` of keys that follow the others.
  int64_t first_position = 0;  // The position of query 0 among the keys.
  int64_t context = 0;         // The positions before this see all of the history.
  int64_t history = 0;         // The targets start here.

  /// The targets that come before a query but belong to other groups, and so are hidden from it.
  Interval other_groups(int64_t query, int64_t group_size) const {
    const int64_t target = first_position + query - history;
    return group_size > 0 && target > 0 ? Interval{history, history + target / group_size * group_size} : Interval{};
  }
};

/// The arguments that turn attention into HSTU's. HSTU's alpha is attention's scale. Tensors have a first axis of B.
struct HstuWeights {
  float scale = 1;
  int64_t group_size = 0;
  TensorView mask;
  std::span<const float> position_bias;
  std::span<const float> time_bias;
  TensorView q_times;
  TensorView k_times;
  float* dposition_bias = nullptr;  // Optional outputs of the backward pass.
  float* dtime_bias = nullptr;
};

/// Every tensor of `call` that is not paged has a first axis of B here, even if it is packed or shared. The call's
/// lengths, starts and windows are in `sequences`.
struct StridedAttentionArgs {
  ops::Attention call;
  float scale = 1;
  std::span<const StridedSequence> sequences;
  const HstuWeights* hstu = nullptr;
  ops::Quantized k_tail;
  ops::Quantized v_tail;
};

/// Weights [K, N] and their bias [1, N]. Scales and offsets have N columns, and a row for each `block` rows.
struct Projection {
  ops::Quantized w;
  int64_t block = 1;
  TensorView bias;
};

/// out = quant(activation(x·linear.w + linear.bias)), or with `up`, quant(activation(the same) * (x·up.w + up.bias)).
struct Product {
  ops::Quantized x;  // [M, K]
  Projection linear;
  Projection up;
  Activation activation = Activation::none;
  bool exact = false;      // Sum integers, and scale afterwards.
  ops::StaticQuant quant;  // [1, N]
  TensorView out;          // [M, N]
};

/// The products of all groups, whose tensors are whole, as `ops::GroupedMatmul` has them for a split of m or k. The
/// groups are on the host or the device.
struct GroupedProduct {
  Product whole;
  ops::Split split;
  ops::Groups groups;
};

/// For h = activation(z) * up, or without `up`, h = activation(z): turns z and up into their gradients, and dh into h.
struct ActivationBackwardArgs {
  Activation activation = Activation::none;
  TensorView z;
  TensorView up;
  TensorView dh;
  TensorView h;  // Optional. May be dh.
};

struct ByteCopy {
  std::byte* to;
  const std::byte* from;
  int64_t bytes;
};

}  // namespace plait
