// The kernels that only some mixtures of experts need, and LoRA's.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/kernel_test.h"

namespace plait::test {
namespace {

using MixtureKernelsTest = KernelTest;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

TensorView integer_rows(std::vector<int32_t>& values, int64_t rows) {
  return TensorView::contiguous(values.data(), DType::int32, {rows, std::ssize(values) / rows});
}

/// The indices of the `count` highest scores.
std::vector<int32_t> highest(const std::vector<double>& scores, int64_t count) {
  std::vector<int32_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t index) { return scores[index]; });
  order.resize(count);
  return order;
}

TEST_P(MixtureKernelsTest, ClampedSwigluEqualsFloat64) {
  const std::vector<int32_t> groups{2, 0, 3};
  for (const int64_t width : {1, 7, 8, 16, 17, 100}) {
    Matrix x = gaussian(5, 2 * width, 3);
    Matrix bias = gaussian(3, 2 * width);
    Matrix out(5, width);
    backend().clamped_swiglu({x.view(), bias.view(), groups, 1.7F, 2, out.view()});
    for (int64_t row = 0; row < x.rows; ++row) {
      const auto biased = [&](int64_t i) { return double{x(row, i)} + bias(row < 2 ? 0 : 2, i); };
      for (int64_t i = 0; i < width; ++i) {
        const double gate = std::min(biased(2 * i), 2.0);
        ASSERT_NEAR(out(row, i), gate * logistic(1.7 * gate) * (std::clamp(biased(2 * i + 1), -2.0, 2.0) + 1), 3e-6);
      }
    }
  }
}

TEST_P(MixtureKernelsTest, SigmoidRoutingKeepsToTheBestGroups) {
  constexpr int64_t kTokens = 20;
  constexpr int64_t kChosen = 3;
  constexpr int64_t kGroups = 5;
  for (const int64_t group_size : {2, 7, 32}) {
    const int64_t experts = kGroups * group_size;
    Matrix logits = gaussian(kTokens, experts);
    const Matrix bias = gaussian(1, experts, 0.05F);
    const Matrix scales = gaussian(1, experts);
    std::vector<int32_t> ids(kTokens * kChosen);
    Matrix weights(kTokens, kChosen);
    backend().route_by_rules({logits.view(), true, integer_rows(ids, kTokens), weights.view()},
                             {true, bias.data.data(), kGroups, 2, 2, 0.25F, scales.data.data()});
    for (int64_t token = 0; token < kTokens; ++token) {
      std::vector<double> ranks(experts);
      for (int64_t i = 0; i < experts; ++i) ranks[i] = logistic(logits(token, i)) + bias(0, i);
      std::vector<double> group_ranks(kGroups);
      for (int64_t group = 0; group < kGroups; ++group) {
        const std::vector own(ranks.begin() + group * group_size, ranks.begin() + (group + 1) * group_size);
        for (const int32_t leader : highest(own, 2)) group_ranks[group] += own[leader];
      }
      const std::vector<int32_t> kept = highest(group_ranks, 2);
      for (int64_t i = 0; i < experts; ++i) ranks[i] -= std::ranges::count(kept, i / group_size) > 0 ? 0 : 100;
      const std::vector<int32_t> chosen = highest(ranks, kChosen);
      double sum = 0.25;
      for (const int32_t expert : chosen) sum += logistic(logits(token, expert));
      for (int64_t k = 0; k < kChosen; ++k) {
        ASSERT_EQ(ids[token * kChosen + k], chosen[k]);
        ASSERT_NEAR(weights(token, k), scales(0, chosen[k]) * logistic(logits(token, chosen[k])) / sum, 1e-6);
      }
    }
  }
}

TEST_P(MixtureKernelsTest, ExpertsWithManyRowsAndABiasForEachEqualFloat64) {
  constexpr int64_t kInputs = 75;
  constexpr int64_t kOutputs = 70;
  constexpr float kScale = 0.5F;
  for (const auto& [dtype, counts] : {std::pair{DType::bf16, std::vector{66, 0, 1, 20}}, {DType::f16, {0, 165, 7}}}) {
    const auto rounded = [&, type = dtype](int64_t rows, float deviation) {
      Matrix matrix = gaussian(rows, kInputs, deviation);
      for (float& value : matrix.data) value = static_cast<float>(round_to(type, value));
      return matrix;
    };
    const bool gated = dtype == DType::bf16;
    PackedMatrix first{.format = format_of(dtype), .outputs = kOutputs, .inputs = kInputs, .gated = gated};
    const int64_t spacing = round_up(backend().packed_bytes(first), kCacheLine);
    const Buffer memory = backend().allocate(spacing * std::ssize(counts));
    first.data = memory.data();
    Matrix x = rounded(std::reduce(counts.begin(), counts.end()), 1);
    Matrix bias = gaussian(x.rows, (gated ? 2 : 1) * kOutputs);
    std::vector<double> expected;
    for (int64_t group = 0, row = 0; group < std::ssize(counts); ++group) {
      std::array matrices{rounded(kOutputs, 0.1F), rounded(kOutputs, 0.1F)};
      PackedMatrix own = first;
      own.data += group * spacing;
      backend().pack({own, 0, matrices[0].view(), matrices[1].view()});
      for (const int64_t end = row + counts[group]; row < end; ++row) {
        for (int64_t i = 0; i < kOutputs; ++i) {
          const auto sum = [&](int which) {
            return kScale * std::inner_product(&x(row, 0), &x(row, 0) + kInputs, &matrices[which](i, 0),
                                               double{bias(row, which * kOutputs + i)});
          };
          expected.push_back(sum(0) * logistic(sum(0)) * (gated ? sum(1) : 1));
        }
      }
    }
    Matrix out(x.rows, kOutputs, NAN);
    backend().matmul({.x = x.view(),
                      .weights = first,
                      .bias = bias.view().split_last(kOutputs),
                      .activation = Activation::silu,
                      .out = out.view(),
                      .scale = kScale,
                      .groups = counts});
    for (size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(out.data[i], expected[i], 1e-5) << dtype << ' ' << i;
  }
}

TEST_P(MixtureKernelsTest, ARowHasTheLowRankTermOfItsAdapterAndExpert) {
  constexpr int32_t kTokens = 41;
  constexpr int64_t kFirstOutput = 3;
  std::vector<int32_t> adapters(kTokens);
  std::vector<int32_t> experts(kTokens);
  std::vector<int32_t> row_of(kTokens);
  for (int32_t token = 0; token < kTokens; ++token) {
    adapters[token] = static_cast<int32_t>(uniform(-1, 1));
    experts[token] = static_cast<int32_t>(uniform(0, 1));
    row_of[token] = kTokens - 1 - token;
  }
  for (const auto& [width, rank] : {std::pair<int64_t, int64_t>{1, 1}, {17, 5}, {64, 16}}) {
    Matrix x = gaussian(kTokens, width);
    Matrix down = gaussian(rank, width);
    Matrix up = gaussian(rank, width);
    const Matrix bias = gaussian(1, kFirstOutput + width);
    Matrix out(kTokens, bias.columns);
    const LowRankTerm term{1, kFirstOutput, down.view(), up.view(), 1};
    backend().low_rank({x.view(), adapters, std::span(&term, 1), bias.data.data(), out.view(),
                        integer_rows(experts, kTokens), integer_rows(row_of, kTokens)});
    for (int32_t token = 0; token < kTokens; ++token) {
      std::vector<double> expected(bias.data.begin(), bias.data.end());
      for (int64_t j = 0; j < rank && adapters[token] == 1 && experts[token] == 1; ++j) {
        const double hidden = std::inner_product(&down(j, 0), &down(j, 0) + width, &x(row_of[token], 0), 0.0);
        for (int64_t i = 0; i < width; ++i) expected[kFirstOutput + i] += hidden * up(j, i);
      }
      for (int64_t i = 0; i < out.columns; ++i) ASSERT_NEAR(out(row_of[token], i), expected[i], 5e-5) << width;
    }
  }
}

PLAIT_ON_EVERY_PATH(MixtureKernelsTest);

}  // namespace
}  // namespace plait::test
