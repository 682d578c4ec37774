// Sinkhorn's iteration, and its gradient through every step taken. A cost has many rows, for tokens, and few columns.
// So a row has a thread, and a column a block. The host reads v after each step, to tell when to stop.

#include <cmath>
#include <vector>

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/sinkhorn_rules.h"

namespace plait::cuda {
namespace {

/// A matrix in f32, stored by columns, so that the threads of neighbouring rows read neighbouring elements.
struct SinkhornMatrix {
  PLAIT_DEVICE float& operator()(int64_t i, int64_t j) const { return data[j * rows + i]; }

  PLAIT_DEVICE float inner(int64_t i, const float* vector) const {
    float sum = 0;
    for (int64_t j = 0; j < columns; ++j) sum += (*this)(i, j) * vector[j];
    return sum;
  }

  PLAIT_DEVICE float u(int64_t i, const float* v) const { return sinkhorn_factor(inner(i, v), rows); }

  float* data;
  int64_t rows;
  int64_t columns;
};

/// Calls `use(j, the sum over i of term(i, j))` for each column.
template <class Term, class Use>
struct SinkhornColumnsKernel {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE void operator()() const {
    // f32 sums of many rows are too noisy for the change to settle.
    const double sum =
        ThreadBlock<kThreads>::sum<double>(rows, [&](int64_t i) { return double{term(i, block_index())}; });
    if (thread_index() == 0) use(block_index(), sum);
  }

  int64_t rows;
  Term term;
  Use use;
};

template <class Term, class Use>
void sum_sinkhorn_columns(const SinkhornMatrix& like, const Term& term, const Use& use) {
  launch(like.columns, SinkhornColumnsKernel<Term, Use>{like.rows, term, use});
}

struct SinkhornSteps {
  /// The memory lasts as long as this does.
  float* floats(int64_t count) {
    return reinterpret_cast<float*>(memory.emplace_back(allocate(count * int64_t{sizeof(float)})).data());
  }

  void start(const TensorView& costs) {
    const SinkhornMatrix a = kernel = {floats(costs.size()), costs.shape[0], costs.shape[1]};
    u = floats(a.rows);
    const View cost(costs);
    for_elements(1, a.rows, [=] PLAIT_LAMBDA(int64_t, int64_t i) {
      float peak = std::numeric_limits<float>::lowest();
      for (int64_t j = 0; j < a.columns; ++j) peak = Max()(peak, float{cost(i, j)});
      for (int64_t j = 0; j < a.columns; ++j) a(i, j) = expf(cost(i, j) - peak);
    });
    v_on_host.assign(a.columns, 1);
    queue_copy(history.emplace_back(floats(a.columns)), v_on_host.data(), a.columns * int64_t{sizeof(float)});
  }

  /// Returns the mean change of v.
  float step() {
    const SinkhornMatrix a = kernel;
    const float* earlier = history.back();
    float* new_u = u;
    float* v = history.emplace_back(floats(a.columns));
    for_elements(1, a.rows, [=] PLAIT_LAMBDA(int64_t, int64_t i) { new_u[i] = a.u(i, earlier); });
    sum_sinkhorn_columns(
        a, [=] PLAIT_LAMBDA(int64_t i, int64_t j) { return new_u[i] * a(i, j); },
        [=] PLAIT_LAMBDA(int64_t j, double sum) { v[j] = static_cast<float>(sinkhorn_factor(sum, a.columns)); });
    const std::vector<float> before = v_on_host;
    read_back(v_on_host.data(), v, a.columns * int64_t{sizeof(float)});
    float change = 0;
    for (int64_t j = 0; j < a.columns; ++j)
      change += std::abs(v_on_host[j] - before[j]) / static_cast<float>(a.columns);
    return change;
  }

  /// Returns whether it converged.
  bool iterate(const ops::Sinkhorn& call) {
    start(call.cost);
    float change = kInfinity;
    while (change > call.tol && std::ssize(history) <= call.max_iters) change = step();
    return change <= call.tol;
  }

  std::vector<Buffer> memory;
  SinkhornMatrix kernel{};      // A = exp(cost - the row's highest)
  float* u = nullptr;           // Of the last step.
  std::vector<float*> history;  // v after each step. Each u follows from the v before it.
  std::vector<float> v_on_host;
};

}  // namespace

bool sinkhorn(const ops::Sinkhorn& call) {
  SinkhornSteps steps;
  const bool converged = steps.iterate(call);
  const SinkhornMatrix a = steps.kernel;
  const float* u = steps.u;
  const float* v = steps.history.back();
  const View out(call.out);
  for_elements(call.out, [=] PLAIT_LAMBDA(int64_t i, int64_t j) { out(i, j).set(u[i] * a(i, j) * v[j]); });
  return converged;
}

void sinkhorn_backward(const ops::Sinkhorn& call, const TensorView& dout, const TensorView& dcost) {
  SinkhornSteps steps;
  steps.iterate(call);
  const SinkhornMatrix a = steps.kernel;
  const SinkhornMatrix da{steps.floats(call.cost.size()), a.rows, a.columns};
  float* du = steps.floats(a.rows);
  float* drows = steps.floats(a.rows);
  float* dv = steps.floats(a.columns);

  // Through out = u·A·v.
  const View dy(dout);
  const float* last_u = steps.u;
  const float* last_v = steps.history.back();
  for_elements(1, a.rows, [=] PLAIT_LAMBDA(int64_t, int64_t i) {
    float sum = 0;
    for (int64_t j = 0; j < a.columns; ++j) {
      da(i, j) = dy(i, j) * last_u[i] * last_v[j];
      sum += dy(i, j) * a(i, j) * last_v[j];
    }
    du[i] = sum;
  });
  const auto set_dv = [=] PLAIT_LAMBDA(int64_t j, double sum) { dv[j] = static_cast<float>(sum); };
  sum_sinkhorn_columns(a, [=] PLAIT_LAMBDA(int64_t i, int64_t j) { return dy(i, j) * last_u[i] * a(i, j); }, set_dv);

  // Through v = 1 / (C·(uᵀA + ε)) and u = 1 / (R·(A·v + ε)), last step first.
  for (size_t step = steps.history.size() - 1; step > 0; --step) {
    const float* v = steps.history[step];
    const float* earlier = steps.history[step - 1];
    for_elements(1, a.rows, [=] PLAIT_LAMBDA(int64_t, int64_t i) {
      const auto dcolumn = [&](int64_t j) { return sinkhorn_sum_gradient(dv[j], v[j], a.columns); };
      const float u = a.u(i, earlier);
      float own_du = du[i];
      for (int64_t j = 0; j < a.columns; ++j) own_du += a(i, j) * dcolumn(j);
      const float drow = sinkhorn_sum_gradient(own_du, u, a.rows);
      for (int64_t j = 0; j < a.columns; ++j) da(i, j) += u * dcolumn(j) + drow * earlier[j];
      du[i] = 0;
      drows[i] = drow;
    });
    sum_sinkhorn_columns(a, [=] PLAIT_LAMBDA(int64_t i, int64_t j) { return drows[i] * a(i, j); }, set_dv);
  }
  const View out(dcost);
  for_elements(dcost, [=] PLAIT_LAMBDA(int64_t i, int64_t j) { out(i, j).set(da(i, j) * a(i, j)); });
}

}  // namespace plait::cuda
