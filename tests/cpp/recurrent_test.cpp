#include <cmath>

#include "support/kernel_test.h"

namespace plait::test {
namespace {

constexpr int32_t kNone = RecurrentSlots::kNone;

class ShortConvolutionTest : public KernelTest {
 protected:
  static constexpr int64_t kTokens = 9;
  static constexpr int64_t kSlots = 4;

  /// Makes one sequence's inputs, and slots that are full of NaN.
  void prepare(int64_t channels, int64_t taps) {
    inputs_ = gaussian(kTokens, 3 * channels);
    taps_ = gaussian(taps, channels);
    bias_ = gaussian(1, channels);
    stride_ = round_up(taps * channels * int64_t{sizeof(float)}, kCacheLine);
    states_ = backend().allocate(kSlots * stride_);
    backend().copy(states_.data(), std::vector<uint8_t>(states_.size(), 0xFF).data(), states_.size());
  }

  /// Runs as many tokens as there are `writes`, from position `first`, and checks their outputs.
  void run(int32_t first, int32_t read, const std::vector<int32_t>& writes) {
    const auto count = static_cast<int32_t>(writes.size());
    const int64_t channels = taps_.columns;
    const auto third = [&](int64_t index) {
      Matrix part(count, channels);
      for (int64_t t = 0; t < count; ++t) std::copy_n(&inputs_(first + t, index * channels), channels, &part(t, 0));
      return part;
    };
    std::array parts{third(0), third(1), third(2)};
    Matrix out(count, channels);
    const BatchedSequence sequence{.queries = count, .length = first + count};
    backend().short_convolution({parts[0].view(),
                                 parts[1].view(),
                                 parts[2].view(),
                                 taps_.view(),
                                 bias_.view(),
                                 std::span(&sequence, 1),
                                 {states_.data(), stride_, std::span(&read, 1), writes},
                                 out.view()});
    for (int64_t t = first; t < first + count; ++t) {
      for (int64_t i = 0; i < channels; ++i) {
        double sum = bias_(0, i);
        for (int64_t back = 0; back < taps_.rows && back <= t; ++back) {
          sum += double{taps_(taps_.rows - 1 - back, i)} * inputs_(t - back, i) * inputs_(t - back, channels + i);
        }
        ASSERT_NEAR(out(t - first, i), inputs_(t, 2 * channels + i) * sum, 1e-5) << t << ' ' << i;
      }
    }
  }

 private:
  Matrix inputs_{0, 0};
  Matrix taps_{0, 0};
  Matrix bias_{0, 0};
  int64_t stride_ = 0;
  Buffer states_;
};

TEST_P(ShortConvolutionTest, GoesOnFromAnySlotThatItWrote) {
  for (const int64_t channels : {1, 17, 300}) {
    for (const int64_t taps : {1, 3, 6}) {
      prepare(channels, taps);
      run(0, 0, {kNone, 0});
      run(2, 0, {0, 1, kNone, 2});
      run(3, 0, {3});
      run(4, 1, {kNone, kNone, 1});
      run(4, 3, {3});
      run(6, 2, {kNone, kNone, kNone});
      run(7, 1, {1, 2});
    }
  }
}

PLAIT_ON_EVERY_PATH(ShortConvolutionTest);

using DeltaRuleTest = KernelTest;

/// One token of one head, in float64. `state` is [key channels, value channels].
std::vector<double> delta_step(std::vector<double>& state, std::span<const float> query, std::span<const float> key,
                               std::span<const float> value, double decay, double strength) {
  std::vector<double> out(value.size());
  for (size_t v = 0; v < value.size(); ++v) {
    const auto entry = [&](size_t k) -> double& { return state[k * value.size() + v]; };
    double recalled = 0;
    for (size_t k = 0; k < key.size(); ++k) recalled += (entry(k) *= decay) * key[k];
    for (size_t k = 0; k < key.size(); ++k)
      out[v] += (entry(k) += key[k] * strength * (value[v] - recalled)) * query[k];
  }
  return out;
}

TEST_P(DeltaRuleTest, EqualsFloat64AndGivesTheSameBitsHoweverItIsCut) {
  constexpr int32_t kTokens = 21;
  constexpr int64_t kKeyHeads = 2;
  constexpr int64_t kHeads = 4;
  for (const auto& [key_dim, value_dim] :
       {std::pair<int64_t, int64_t>{1, 1}, {7, 33}, {17, 15}, {128, 128}, {130, 2}}) {
    const float small = 1 / std::sqrt(static_cast<float>(key_dim));
    Matrix queries = gaussian(kTokens, kKeyHeads * key_dim, small);
    Matrix keys = gaussian(kTokens, kKeyHeads * key_dim, small);
    Matrix values = gaussian(kTokens, kHeads * value_dim);
    Matrix strengths = gaussian(kTokens, kHeads);
    Matrix times = gaussian(kTokens, kHeads, 10);
    const Matrix time_bias = gaussian(1, kHeads);
    const std::array<float, kHeads> rates{0.001F, 0.1F, 1, 16};
    const int64_t stride = round_up(kHeads * DeltaRuleArgs::state_bytes(key_dim, value_dim), kCacheLine);
    const Buffer states = backend().allocate(2 * stride);

    const auto run_in_steps_of = [&](int32_t step) {
      backend().copy(states.data(), std::vector<uint8_t>(states.size(), 0xFF).data(), states.size());
      Matrix out(kTokens, kHeads * value_dim);
      for (int32_t first = 0, slot = 0; first < kTokens; first += step, slot = 1 - slot) {
        const int32_t count = std::min(step, kTokens - first);
        const auto own = [&](Matrix& matrix) { return matrix.view().slice(0, first, count); };
        std::vector<int32_t> writes(count, kNone);
        writes.back() = 1 - slot;
        const BatchedSequence sequence{.queries = count, .length = first + count};
        const RecurrentSlots slots{states.data(), stride, std::span(&slot, 1), writes};
        backend().delta_rule({own(queries).split_last(key_dim), own(keys).split_last(key_dim),
                              own(values).split_last(value_dim), own(strengths), own(times), time_bias.data.data(),
                              rates.data(), std::span(&sequence, 1), std::span(&slots, 1), kHeads,
                              own(out).split_last(value_dim)});
      }
      return out;
    };
    const Matrix out = run_in_steps_of(kTokens);
    for (const int32_t step : {1, 4}) ASSERT_EQ(run_in_steps_of(step).data, out.data) << step;

    for (int64_t head = 0; head < kHeads; ++head) {
      std::vector<double> state(key_dim * value_dim);
      const int64_t first_key = head / (kHeads / kKeyHeads) * key_dim;
      for (int64_t t = 0; t < kTokens; ++t) {
        const double decay = std::exp(-rates[head] * std::log1p(std::exp(double{times(t, head)} + time_bias(0, head))));
        const auto expected = delta_step(
            state, std::span(&queries(t, first_key), key_dim), std::span(&keys(t, first_key), key_dim),
            std::span(&values(t, head * value_dim), value_dim), decay, 1 / (1 + std::exp(-strengths(t, head))));
        for (int64_t v = 0; v < value_dim; ++v) {
          ASSERT_NEAR(out(t, head * value_dim + v), expected[v], 1e-5 * (1 + std::abs(expected[v]))) << key_dim;
        }
      }
    }
  }
}

PLAIT_ON_EVERY_PATH(DeltaRuleTest);

}  // namespace
}  // namespace plait::test
