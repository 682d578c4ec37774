#pragma once

// What grouped matmul and the feed-forward layer share.

#include <optional>
#include <string_view>
#include <vector>

#include "plait/ops/checker.h"

namespace plait::ops {

/// Which part of each tensor belongs to each group.
class Grouping {
 public:
  /// `x` is [M, K].
  Grouping(const Checker& check, Split split, const Groups& groups, const TensorView& x);

  int64_t count() const { return count_; }
  Split split() const { return split_; }
  const Groups& groups() const { return groups_; }
  /// Each group's rows, or for split k columns. A trusted list on a GPU is read only now, which waits for the stream.
  const std::vector<Interval>& parts() const;
  /// How many rows or columns the groups cover.
  int64_t end() const { return parts().empty() ? 0 : parts().back().end; }

  TensorView of_x(const TensorView& x, int64_t group) const;
  TensorView of_w(const TensorView& w, int64_t group) const;
  TensorView of_out(const TensorView& out, int64_t group) const;
  /// A group's part of a tensor that is shaped like a bias, as [1, N].
  TensorView of_bias(const TensorView& bias, int64_t group) const;

  Shape bias_shape(int64_t outputs) const { return split_ == Split::none ? Shape{outputs} : Shape{count(), outputs}; }
  Shape out_shape(int64_t outputs) const {
    return split_ == Split::k ? Shape{count(), rows_, outputs} : Shape{rows_, outputs};
  }

  /// Zeroes what lies past the groups along an axis.
  void clear_rest(const Backend& backend, const TensorView& tensor, int axis) const;

 private:
  const Checker& check_;
  Split split_;
  Groups groups_;
  int64_t rows_;
  int64_t grouped_;  // The extent of the axis that is split.
  int64_t count_;
  mutable std::optional<std::vector<Interval>> parts_;
};

/// Checked weights and bias for each group.
class GroupedLayer {
 public:
  struct Names {
    std::string_view w;
    std::string_view bias;
  };

  GroupedLayer(const Checker& check, const Grouping& grouping, Names names, const Quantized& w, const TensorView& bias,
               int64_t inputs);

  int64_t outputs() const { return w_.values.width(); }
  /// The work, in the units that `launch` takes.
  double work(const TensorView& x) const { return w_.values.size() + static_cast<double>(x.size()) * outputs() / 16; }

  /// Checks that the layer can multiply `x`, whose scale and offset are broadcast. Returns whether the sums are then
  /// exact.
  bool check_input(const Quantized& x) const;
  /// Checks both gradients. Only float weights can be differentiated.
  void check_gradients(std::string_view dw_name, const TensorView& dw, std::string_view dbias_name,
                       const TensorView& dbias) const;

  /// Checks `quant`, and broadcasts it for this many outputs.
  StaticQuant broadcast(const StaticQuant& quant, int64_t outputs) const;

  /// Computes `whole`, in which the caller has set x, out, activation, exact and quant.
  void multiply(const Backend& backend, const Product& whole, Gate gate = Gate::none) const;
  /// The same, but the caller must then run the `products`, to which each group's part may have been appended.
  void start_multiplying(const Backend& backend, std::vector<Product>& products, const Product& whole,
                         Gate gate = Gate::none) const;
  /// Computes dx, dw and dbias from dz, the gradient of x·w + bias. Each result is optional.
  void backward(const Backend& backend, const TensorView& x, const TensorView& dz, const TensorView& dx,
                const TensorView& dw, const TensorView& dbias) const;

 private:
  Projection of_group(const Projection& all, int64_t group) const;
  /// Has the back end compute all groups with one kernel. Returns false if it declines.
  bool multiply_at_once(const Backend& backend, const Product& whole, Split split) const;

  const Checker& check_;
  const Grouping& grouping_;
  Names names_;
  Quantized w_;  // The scale and offset are [G, K / block, N].
  int64_t block_ = 1;
  TensorView bias_;
};

/// out [G, N] holds the column sums of each matrix of x [G, C, N].
void sum_each_matrix(const Backend& backend, const TensorView& x, const TensorView& out);

/// Memory for an intermediate result.
struct TemporaryTensor {
  TemporaryTensor(const Backend& backend, DType dtype, const Shape& shape);

  Buffer memory;
  TensorView view;
};

}  // namespace plait::ops
