// The fused optimizers. A warp updates a row.

#include <cmath>

#include "plait/backend/cuda/kernels/tables/rows.h"
#include "plait/backend/update_formulas.h"

namespace plait::cuda {
namespace {

struct StateElement {
  PLAIT_DEVICE operator float() const { return *address; }
  PLAIT_DEVICE void set(float x) const { *address = x; }

  float* address;
};

struct RowUpdater {
  using Kind = UpdateRule::Kind;

  PLAIT_DEVICE void operator()(int64_t k) const {
    const uint32_t slot = gradients.slots[k];
    if (slot < ResidentRows::kFirstSlot) return;
    float* w = table_row(rows.values, slot);
    float* state = table_row(rows.state, slot);
    const float* g = table_row(gradients.sums, k);
    rows.changed[slot] = true;
    switch (rule.kind) {
      case Kind::sgd: return update_elements<Kind::sgd>(w, state, g);
      case Kind::adagrad: return update_elements<Kind::adagrad>(w, state, g);
      case Kind::adam: return update_elements<Kind::adam>(w, state, g);
      case Kind::ftrl: return update_elements<Kind::ftrl>(w, state, g);
      case Kind::rowwise_adagrad: return update_rowwise(w, *state, g);
    }
  }

  template <Kind kKind>
  PLAIT_DEVICE void update_elements(float* w, float* state, const float* g) const {
    PLAIT_NO_UNROLL
    for (int column = first_row_column(); column < width; column += kWarp) {
      const auto moment = [&](int which) { return StateElement{state + which * width + column}; };
      w[column] = updated_weight<kKind>(rule, w[column], g[column] * scale, moment, [](float x) { return sqrtf(x); });
    }
  }

  PLAIT_DEVICE void update_rowwise(float* w, float& sum, const float* gradient) const {
    const auto g = [&](int column) { return gradient[column] * scale + rule.decay * w[column]; };
    const float before = sum;
    float squares = 0;
    for (int column = first_row_column(); column < width; column += kWarp) squares += g(column) * g(column);
    const float after = before + warp_reduce(squares, Plus()) / static_cast<float>(width);
    if (first_row_column() == 0) sum = after;
    const float rate = rule.lr / (sqrtf(after) + rule.eps);
    for (int column = first_row_column(); column < width; column += kWarp)
      w[column] = w[column] * rule.retention - rate * g(column);
  }

  ResidentRows rows;
  GradientRows gradients;
  float scale;
  UpdateRule rule;
  int width = static_cast<int>(rows.values.stride);
};

}  // namespace

void apply_gradients(const ResidentRows& rows, const GradientRows& gradients, int64_t count, float scale,
                     const UpdateRule& rule) {
  for_table_rows(count, RowUpdater{rows, gradients, scale, rule});
}

void square_gradients(const GradientRows& gradients, int64_t count, double* squares) {
  for_table_rows(count, [=] PLAIT_LAMBDA(int64_t k) {
    double sum = 0;
    for (int64_t column = first_row_column(); column < gradients.sums.stride; column += kWarp)
      sum += double{table_row(gradients.sums, k)[column]} * table_row(gradients.sums, k)[column];
    sum = warp_reduce(sum, Plus());
    if (first_row_column() == 0) squares[k] = gradients.slots[k] >= ResidentRows::kFirstSlot ? sum : 0;
  });
}

}  // namespace plait::cuda
