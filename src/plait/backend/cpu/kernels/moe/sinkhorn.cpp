// Sinkhorn's iteration, and its gradient through every step taken. Both run on one thread, since each step depends on
// the one before.

#include <cmath>
#include <vector>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/sampling/score_scans.h"
#include "plait/backend/cpu/kernels/strided_row.h"
#include "plait/backend/sinkhorn_rules.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Rows are padded with zeros to whole vectors.
using PaddedRow = std::vector<float>;

float inner(const float* a, const PaddedRow& b) {
  Floats sum{};
  for (size_t j = 0; j < b.size(); j += kLanes) sum = fma(load(a + j), load(&b[j]), sum);
  return sum_lanes(sum);
}

/// sums += weight·x
void add_scaled(float* sums, const float* x, float weight, int64_t width) {
  for (int64_t j = 0; j < width; j += kLanes) store(sums + j, fma(load(x + j), splat(weight), load(sums + j)));
}

struct SinkhornIteration {
  explicit SinkhornIteration(const ops::Sinkhorn& call)
      : rows(call.cost.shape[0]),
        columns(call.cost.shape[1]),
        width(round_up(columns, kLanes)),
        kernel(rows * width),
        history{PaddedRow(width)} {
    for (int64_t i = 0; i < rows; ++i) {
      const std::span<float> row(&kernel[i * width], columns);
      read_row(row_of(call.cost, i), [&](int64_t j, Floats x) { store(&row[j], x); });
      const float peak = std::max(highest(row), kLowest);
      for_vectors(row, [&](int64_t j, Floats x) { store(&row[j], exp_nonpositive(x - peak)); });
    }
    std::fill_n(history[0].begin(), columns, 1.0F);
    while (change > call.tol && std::ssize(history) <= call.max_iters) step();
  }

  const float* row(int64_t i) const { return &kernel[i * width]; }
  float u(int64_t i, const PaddedRow& v) const { return sinkhorn_factor(inner(row(i), v), rows); }

  void step() {
    // f32 sums of many rows are too noisy for the change to settle, so they are gathered in double.
    constexpr int64_t kRun = 64;
    std::vector<double> totals(width);
    PaddedRow v(width);
    for (int64_t first = 0; first < rows; first += kRun) {
      for (int64_t i = first; i < std::min(rows, first + kRun); ++i)
        add_scaled(v.data(), row(i), u(i, history.back()), width);
      for (int64_t j = 0; j < columns; ++j) totals[j] += std::exchange(v[j], 0.0F);
    }
    change = 0;
    for (int64_t j = 0; j < columns; ++j) {
      v[j] = static_cast<float>(sinkhorn_factor(totals[j], columns));
      change += std::abs(v[j] - history.back()[j]) / static_cast<float>(columns);
    }
    history.push_back(std::move(v));
  }

  int64_t rows;
  int64_t columns;
  int64_t width;
  PaddedRow kernel;                // A = exp(cost - the row's highest)
  std::vector<PaddedRow> history;  // v after each step. Each u follows from the v before it.
  float change = kInfinity;
};

}  // namespace

bool sinkhorn(const ops::Sinkhorn& call) {
  const SinkhornIteration iteration(call);
  const auto& history = iteration.history;
  for (int64_t i = 0; i < iteration.rows; ++i) {
    const float u = iteration.u(i, history[history.size() - 2]);
    write_row(row_of(call.out, i),
              [&](int64_t j) { return u * load(iteration.row(i) + j) * load(&history.back()[j]); });
  }
  return iteration.change <= call.tol;
}

void sinkhorn_backward(const ops::Sinkhorn& call, const TensorView& dout, const TensorView& dcost) {
  const SinkhornIteration iteration(call);
  const auto& history = iteration.history;
  const int64_t width = iteration.width;
  PaddedRow dkernel(iteration.kernel.size());
  PaddedRow du(iteration.rows);
  PaddedRow dv(width);

  // Through out = u·A·v.
  for (int64_t i = 0; i < iteration.rows; ++i) {
    const float u = iteration.u(i, history[history.size() - 2]);
    read_row(row_of(dout, i), [&](int64_t j, Floats dy) {
      const Floats a = load(iteration.row(i) + j);
      const Floats v = load(&history.back()[j]);
      store(&dkernel[i * width + j], dy * u * v);
      store(&dv[j], load(&dv[j]) + dy * u * a);
      du[i] += sum_lanes(dy * a * v);
    });
  }
  // Through v = 1 / (C·(uᵀA + ε)) and u = 1 / (R·(A·v + ε)), last step first.
  for (size_t step = history.size() - 1; step > 0; --step) {
    PaddedRow dcolumns(width);
    for (int64_t j = 0; j < width; ++j)
      dcolumns[j] = sinkhorn_sum_gradient(std::exchange(dv[j], 0.0F), history[step][j], iteration.columns);
    const PaddedRow& earlier = history[step - 1];
    for (int64_t i = 0; i < iteration.rows; ++i) {
      const float u = iteration.u(i, earlier);
      const float drow =
          sinkhorn_sum_gradient(std::exchange(du[i], 0.0F) + inner(iteration.row(i), dcolumns), u, iteration.rows);
      add_scaled(&dkernel[i * width], dcolumns.data(), u, width);
      add_scaled(&dkernel[i * width], earlier.data(), drow, width);
      add_scaled(dv.data(), iteration.row(i), drow, width);
    }
  }
  for (int64_t i = 0; i < iteration.rows; ++i) {
    write_row(row_of(dcost, i), [&](int64_t j) { return load(&dkernel[i * width + j]) * load(iteration.row(i) + j); });
  }
}

}  // namespace plait::cpu::PLAIT_ISA
