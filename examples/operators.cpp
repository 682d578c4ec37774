// Trains a small layer, causal attention and then a mixture of experts, to give back its input. Prints the loss.

#include <plait/ops/ops.h>

#include <iostream>
#include <random>
#include <vector>

namespace {

namespace ops = plait::ops;

constexpr int64_t kTokens = 48;
constexpr int64_t kHeads = 2;
constexpr int64_t kHeadDim = 8;
constexpr int64_t kWidth = kHeads * kHeadDim;
constexpr int64_t kInner = 32;
constexpr int64_t kExperts = 4;

/// Operators take views. The memory is the caller's.
template <class T = float, plait::DType kDtype = plait::DType::f32>
struct Tensor {
  Tensor(std::initializer_list<int64_t> shape)
      : view(plait::TensorView::contiguous(nullptr, kDtype, shape)), data(view.size()) {
    view.data = data.data();
  }
  Tensor(const Tensor&) = delete;

  plait::TensorView view;
  std::vector<T> data;
};

using Indices = Tensor<int32_t, plait::DType::int32>;

/// A tensor of floats, and its gradient.
struct Variable {
  Variable(std::initializer_list<int64_t> shape, float deviation = 0) : value(shape), gradient(shape) {
    static std::mt19937 random;
    std::normal_distribution<float> normal;
    for (float& x : value.data) x = deviation * normal(random);
  }

  void descend() {
    for (size_t i = 0; i < value.data.size(); ++i) value.data[i] -= 0.1F * gradient.data[i];
  }

  Tensor<> value;
  Tensor<> gradient;
};

plait::TensorView by_head(const Tensor<>& tensor) { return tensor.view.split_last(kHeadDim).with_axis(0); }

void train() {
  Variable q({kTokens, kWidth}, 1);
  Variable k({kTokens, kWidth}, 1);
  Variable v({kTokens, kWidth}, 1);
  Variable w1({kExperts, kWidth, 2 * kInner}, 0.25F);
  Variable w2({kExperts, kInner, kWidth}, 0.2F);
  Variable attended({kTokens, kWidth});
  Variable rows({kTokens, kWidth});
  Variable results({kTokens, kWidth});
  Variable y({kTokens, kWidth});
  const Tensor<> lse{1, kHeads, kTokens};
  const Indices row_of{kTokens, 1};
  const Indices counts{kExperts};
  Indices ids{kTokens, 1};
  for (int32_t token = 0; token < kTokens; ++token) ids.data[token] = token % kExperts;

  // A call is a description, which serves the forward pass and the backward.
  const ops::Attention attention{.q = by_head(q.value),
                                 .k = by_head(k.value),
                                 .v = by_head(v.value),
                                 .out = by_head(attended.value),
                                 .lse = lse.view,
                                 .causal = true};
  const ops::Ffn experts{.x = rows.value.view,
                         .w1 = w1.value.view,
                         .w2 = w2.value.view,
                         .out = results.value.view,
                         .activation = plait::Activation::silu,
                         .gate = ops::Gate::first,
                         .groups = {.counts = counts.view}};
  const ops::MoeUnpermute combine{.rows = results.value.view, .row_of = row_of.view, .out = y.value.view};

  for (int step = 0; step <= 400; ++step) {
    ops::attention(attention);
    ops::moe_permute({.x = attended.value.view,
                      .expert_ids = ids.view,
                      .rows = rows.value.view,
                      .row_of = row_of.view,
                      .counts = counts.view});
    ops::ffn(experts);
    ops::moe_unpermute(combine);

    float loss = 0;
    for (size_t i = 0; i < y.value.data.size(); ++i) {
      const float error = y.value.data[i] - v.value.data[i];
      loss += error * error / kTokens;
      y.gradient.data[i] = 2 * error / kTokens;
    }
    if (step % 100 == 0) std::cout << "step " << step << ", loss " << loss << '\n';

    ops::moe_unpermute_backward(combine, {.dout = y.gradient.view, .drows = results.gradient.view});
    ops::ffn_backward(
        experts,
        {.dout = results.gradient.view, .dx = rows.gradient.view, .dw1 = w1.gradient.view, .dw2 = w2.gradient.view});
    ops::moe_permute_backward(rows.gradient.view, row_of.view, attended.gradient.view);
    ops::attention_backward(attention, {.dout = by_head(attended.gradient),
                                        .dq = by_head(q.gradient),
                                        .dk = by_head(k.gradient),
                                        .dv = by_head(v.gradient)});
    for (Variable* parameter : {&q, &k, &w1, &w2}) parameter->descend();
  }
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
