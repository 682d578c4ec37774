#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "plait/core/integers.h"
#include "support/kernel_test.h"

namespace plait::test {
namespace {

constexpr std::array kWeightTypes{DType::f32, DType::bf16, DType::f16, DType::int8, DType::int4};
constexpr int64_t kQuantizedBlock = 32;

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::relu: return std::max(x, 0.0);
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::gelu: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::fast_gelu: return x / (1 + std::exp(-1.702 * x));
    default: return x;
  }
}

class MatmulTest : public KernelTest {
 protected:
  PackedMatrix pack(DType dtype, const TensorView& weights, const TensorView& up = {}) {
    PackedMatrix matrix{
        .format = format_of(dtype), .outputs = weights.shape[0], .inputs = weights.shape[1], .gated = bool(up)};
    matrix.data = memory_.emplace_back(backend().allocate(backend().packed_bytes(matrix))).data();
    for (int64_t first = 0; first < matrix.outputs; first += PackedMatrix::kPackAlignment) {
      const int64_t count = std::min(PackedMatrix::kPackAlignment, matrix.outputs - first);
      backend().pack({matrix, first, weights.slice(0, first, count), up ? up.slice(0, first, count) : up});
    }
    return matrix;
  }

  static Matrix unpack(const PackedMatrix& matrix) {
    std::vector<int32_t> ids(matrix.outputs);
    std::iota(ids.begin(), ids.end(), 0);
    Matrix out(matrix.outputs, matrix.inputs);
    backend().embed({.table = matrix, .ids = ids, .out = out.view()});
    return out;
  }

  static Matrix multiply(const TensorView& x, const PackedMatrix& weights, int threads = 1, int variant = 0) {
    Matrix out(x.shape[0], weights.outputs, NAN);
    backend().run({threads},
                  [&] { backend().matmul({.x = x, .weights = weights, .out = out.view(), .variant = variant}); });
    return out;
  }

  void expect_float64_product(DType dtype, Matrix x, Matrix weights, int variant = 0) {
    SCOPED_TRACE(testing::Message() << dtype << ' ' << x.rows << 'x' << x.columns << 'x' << weights.rows);
    // An identity matrix below quantized weights shows how the activations were rounded.
    const int64_t identity = weights.rows;
    if (!is_float(dtype)) {
      weights.rows += x.columns;
      weights.data.resize(weights.rows * weights.columns);
      for (int64_t k = 0; k < x.columns; ++k) weights(identity + k, k) = 1;
    }
    const PackedMatrix packed = pack(dtype, weights.view());
    const Matrix out = multiply(x.view(), packed, 2, variant);
    const Matrix w = unpack(packed);
    Matrix rounded = x;
    for (int64_t i = 0; i < std::ssize(x.data); ++i) {
      const int64_t k = i % x.columns;
      if (is_float(dtype) && rounds_activations(dtype))
        rounded.data[i] = static_cast<float>(round_to(dtype, x.data[i]));
      if (is_float(dtype)) continue;
      rounded.data[i] = out(i / x.columns, identity + k) / w(identity + k, k);
      activation_error += std::pow(rounded.data[i] - x.data[i], 2);
      activation_power += std::pow(x.data[i], 2);
    }
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t output = 0; output < w.rows; ++output) {
        double sum = 0;
        double magnitude = 0;
        for (int64_t k = 0; k < w.columns; ++k) {
          const double term = double{rounded(row, k)} * w(output, k);
          sum += term;
          magnitude += std::abs(term);
        }
        ASSERT_NEAR(out(row, output), sum, 1e-6 * magnitude) << "row " << row << ", output " << output;
      }
    }
  }

  double activation_error = 0;
  double activation_power = 0;

 private:
  std::vector<Buffer> memory_;
};

/// For sums of integers, and the promise of the same bits.
using CpuMatmulTest = MatmulTest;

TEST_P(MatmulTest, FloatWeightsRoundToNearestEven) {
  Matrix weights = gaussian(37, 70);
  for (float& value : weights.data) value = std::ldexp(value, static_cast<int>(uniform(-28, 18)));
  const std::array edges{1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-25F, 0x3p-25F, 65519.F, -65520.F};
  std::ranges::copy(edges, weights.data.begin());
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const Matrix stored = unpack(pack(dtype, weights.view()));
    for (size_t i = 0; i < stored.data.size(); ++i) ASSERT_EQ(stored.data[i], round_to(dtype, weights.data[i])) << i;
  }
}

TEST_P(MatmulTest, QuantizedWeightsStayClose) {
  Matrix weights = gaussian(70, 330);
  // int4 has to beat the 0.086 of even levels with each block's extreme weight at -8, by a clear margin.
  for (const auto& [dtype, most] : {std::pair{DType::int8, 0.008}, std::pair{DType::int4, 0.078}}) {
    const Matrix stored = unpack(pack(dtype, weights.view()));
    double squares = 0;
    for (size_t i = 0; i < stored.data.size(); ++i) squares += std::pow(stored.data[i] - weights.data[i], 2);
    EXPECT_LT(std::sqrt(squares / static_cast<double>(stored.data.size())), most) << dtype;
  }
}

TEST_P(MatmulTest, ALoudInputDoesNotDrownItsNeighbours) {
  Matrix weights = gaussian(64, 640);
  for (int64_t row = 0; row < 64; ++row) weights(row, 0) *= 30;
  const Matrix stored = unpack(pack(DType::int4, weights.view()));
  double squares = 0;
  for (int64_t row = 0; row < 64; ++row) squares += std::pow(stored(row, 1) - weights(row, 1), 2);
  EXPECT_LT(std::sqrt(squares / 64), 0.12);
}

TEST_P(MatmulTest, PacksTransposedSourcesAlike) {
  Matrix weights = gaussian(45, 67);
  Matrix transposed(67, 45);
  for (int64_t i = 0; i < std::ssize(weights.data); ++i) transposed(i % 67, i / 67) = weights.data[i];
  for (const DType dtype : kWeightTypes) {
    EXPECT_EQ(unpack(pack(dtype, transposed.view().transposed())).data, unpack(pack(dtype, weights.view())).data);
  }
}

TEST_P(MatmulTest, EqualsFloat64AroundTileEdges) {
  constexpr std::array kEdges{1, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 97, 290};
  const auto edge = [&] { return kEdges[uniform(0, kEdges.size() - 1)]; };
  for (const DType dtype : kWeightTypes) {
    for (const int rows : {1, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25}) {
      const int64_t inputs = edge();
      expect_float64_product(dtype, gaussian(rows, inputs), gaussian(edge(), inputs));
    }
    for (const int rows : {1, 2, 3}) expect_float64_product(dtype, gaussian(rows, 40), gaussian(290, 40));
  }
  EXPECT_LE(std::sqrt(activation_error), 0.01 * std::sqrt(activation_power));
}

TEST_P(MatmulTest, EveryVariantEqualsFloat64) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (int variant = 0; variant < backend().matmul_variants; ++variant) {
      expect_float64_product(dtype, gaussian(variant % 2 == 0 ? 3 : 41, 1100), gaussian(70, 1100), variant);
    }
  }
}

TEST_P(MatmulTest, LargeMatricesEqualFloat64) {
  // A GPU takes the first's inputs in several panels, and divides the second's among blocks.
  expect_float64_product(DType::bf16, gaussian(7, 2500), gaussian(20, 2500));
  if (on_gpu()) expect_float64_product(DType::bf16, gaussian(17, 30'100), gaussian(70, 30'100));
}

TEST_P(MatmulTest, InputsThatAGpuDividesAreAddedBeforeTheGateAndTheNorm) {
  if (!on_gpu()) GTEST_SKIP() << "CPUs never divide them.";
  constexpr int64_t kInputs = 30'100;
  Matrix x = gaussian(16, kInputs);
  Matrix gate = gaussian(35, kInputs, 0.01F);
  Matrix up = gaussian(35, kInputs, 0.01F);
  // Each alone is too small to be divided.
  const Matrix gate_sums = multiply(x.view(), pack(DType::bf16, gate.view()));
  const Matrix up_sums = multiply(x.view(), pack(DType::bf16, up.view()));
  Matrix gain = gaussian(1, 35);
  Matrix out(16, 35, NAN);
  Matrix normalised = out;
  backend().matmul_and_norm({x.view(), pack(DType::bf16, gate.view(), up.view()), {}, Activation::silu, {}, out.view()},
                            {out.view(), gain.view(), {}, false, 0, normalised.view()});
  for (int64_t row = 0; row < out.rows; ++row) {
    const double size = std::sqrt(std::inner_product(&out(row, 0), &out(row, 0) + 35, &out(row, 0), 0.0) / 35);
    for (int64_t i = 0; i < out.columns; ++i) {
      ASSERT_NEAR(out(row, i), activate(Activation::silu, gate_sums(row, i)) * up_sums(row, i), 1e-3);
      ASSERT_NEAR(normalised(row, i), out(row, i) / size * gain(0, i), 1e-5);
    }
  }
}

TEST_P(MatmulTest, EachGroupMeetsItsOwnWeights) {
  constexpr int64_t kInputs = 45;
  constexpr int64_t kOutputs = 70;
  for (const DType dtype : kWeightTypes) {
    for (const std::vector<int32_t>& counts : {std::vector{1, 0, 2, 0}, {0, 17, 9, 16}, {70, 0, 1, 33}}) {
      PackedMatrix first{.format = format_of(dtype), .outputs = kOutputs, .inputs = kInputs, .gated = counts[0] > 0};
      const int64_t spacing = round_up(backend().packed_bytes(first), 64);
      const Buffer memory = backend().allocate(spacing * std::ssize(counts));
      Matrix x = gaussian(std::reduce(counts.begin(), counts.end()), kInputs);
      Matrix expected(x.rows, kOutputs);
      for (int64_t group = 0, row = 0; group < std::ssize(counts); row += counts[group++]) {
        PackedMatrix own = first;
        own.data = memory.data() + group * spacing;
        backend().pack({own, 0, gaussian(kOutputs, kInputs, 0.2F).view(), gaussian(kOutputs, kInputs, 0.2F).view()});
        backend().matmul({.x = x.view().slice(0, row, counts[group]),
                          .weights = own,
                          .activation = Activation::silu,
                          .out = expected.view().slice(0, row, counts[group])});
      }
      first.data = memory.data();
      Matrix out(x.rows, kOutputs, NAN);
      backend().matmul(
          {.x = x.view(), .weights = first, .activation = Activation::silu, .out = out.view(), .groups = counts});
      for (size_t i = 0; i < out.data.size(); ++i)
        ASSERT_NEAR(out.data[i], expected.data[i], 2e-5) << dtype << ' ' << i;
    }
  }
}

TEST_P(MatmulTest, ANormMayFollowInTheSameCall) {
  for (const auto& [rows, width] : {std::pair{2, 40}, {20, 40}, {20, 700}}) {
    const PackedMatrix weights = pack(DType::bf16, gaussian(width, 24).view());
    Matrix x = gaussian(rows, 24);
    Matrix bias = gaussian(1, width);
    Matrix gain = gaussian(1, width);
    const Matrix residual = gaussian(rows, width);
    std::array sums{residual, residual};
    std::array normalised{residual, residual};
    const auto product = [&](int i) {
      return MatmulArgs{x.view(), weights, bias.view(), Activation::none, sums[i].view(), sums[i].view()};
    };
    const auto norm = [&](int i) {
      return NormArgs{sums[i].view(), gain.view(), bias.view(), true, 0.1F, normalised[i].view()};
    };
    backend().matmul(product(0));
    backend().norm(norm(0));
    backend().matmul_and_norm(product(1), norm(1));
    EXPECT_EQ(sums[1].data, sums[0].data);
    EXPECT_EQ(normalised[1].data, normalised[0].data);
  }
}

TEST_P(CpuMatmulTest, IntegerSumsSurviveTheWorstInputs) {
  // Rows that equal the weights meet the Cauchy-Schwarz bound, and equal pairs come closest to saturating.
  Matrix worst = gaussian(128, kQuantizedBlock);
  for (int64_t row = 0; row < 96; ++row) {
    // The first 32 are all ±1, so that every input gets the same gain.
    const int64_t pairs = row < 32 ? 16 : row / 2 % 16 + 1;
    for (int64_t k = 0; k < kQuantizedBlock; ++k) worst(row, k) = k / 2 >= pairs ? 0.0F : row % 2 == 0 ? 1.0F : -1.0F;
  }
  for (const DType dtype : {DType::int8, DType::int4}) expect_float64_product(dtype, worst, worst);
}

TEST_P(MatmulTest, FusesBiasActivationGateAndResidual) {
  constexpr int64_t kRows = 14;
  constexpr int64_t kOutputs = 53;
  Matrix x = gaussian(kRows, 20);
  Matrix gate = gaussian(kOutputs, 20);
  // Weights whose squares add up exactly, and to the same in both, are quantized alike packed apart or together.
  for (float& value : gate.data) value = std::round(32 * value) / 32;
  Matrix up = gate;
  for (float& value : up.data) value *= uniform(0, 1) == 0 ? -1.0F : 1.0F;
  Matrix bias = gaussian(2, kOutputs);
  bias(0, 0) = 200;
  bias(0, 1) = -200;
  for (const DType dtype : kWeightTypes) {
    const Matrix gate_sums = multiply(x.view(), pack(dtype, gate.view()));
    const Matrix up_sums = multiply(x.view(), pack(dtype, up.view()));
    for (int variant = 0; variant < 12; ++variant) {
      const auto activation = static_cast<Activation>(variant / 2);
      const bool gated = variant % 2 == 1;
      const Matrix residual = gaussian(kRows, kOutputs);
      Matrix out = residual;
      const PackedMatrix packed = pack(dtype, gate.view(), gated ? up.view() : TensorView());
      backend().matmul({x.view(), packed, bias.view(), activation, out.view(), out.view()});
      for (int64_t i = 0; i < kRows * kOutputs; ++i) {
        const double factor = gated ? up_sums.data[i] + bias(1, i % kOutputs) : 1;
        const double y = activate(activation, gate_sums.data[i] + bias(0, i % kOutputs)) * factor;
        ASSERT_NEAR(out.data[i], y + residual.data[i], 1e-6 * (1 + std::abs(factor) + std::abs(y))) << variant;
      }
    }
  }
}

TEST_P(CpuMatmulTest, RowsHaveTheSameBitsHoweverTheyAreBlocked) {
  // Enough rows for several bands, long enough to be summed in several runs.
  Matrix x = gaussian(140, 7000);
  Matrix weights = gaussian(33, 7000);
  for (const DType dtype : kWeightTypes) {
    const PackedMatrix packed = pack(dtype, weights.view());
    const Matrix together = multiply(x.view(), packed, 3);
    for (int64_t first = 0, count = 1; first + count <= x.rows; first += 4 * count++) {
      const Matrix few = multiply(x.view().slice(0, first, count), packed);
      ASSERT_TRUE(std::equal(few.data.begin(), few.data.end(), &together.data[first * 33])) << dtype << ' ' << first;
    }
  }
}

TEST_P(MatmulTest, NanReachesOnlyItsOwnRowAndOutput) {
  for (const DType dtype : kWeightTypes) {
    Matrix x = gaussian(3, 50);
    Matrix weights = gaussian(5, 50);
    x(1, uniform(0, 49)) = weights(2, uniform(0, 49)) = NAN;
    const Matrix out = multiply(x.view(), pack(dtype, weights.view()));
    for (int i = 0; i < 15; ++i) EXPECT_EQ(std::isnan(out.data[i]), i / 5 == 1 || i % 5 == 2) << dtype << ' ' << i;
  }
}

TEST_P(MatmulTest, ZerosGiveZerosAndNoRowsGiveNothing) {
  for (const DType dtype : kWeightTypes) {
    const PackedMatrix zeros = pack(dtype, Matrix(4, 40).view());
    EXPECT_EQ(multiply(Matrix(2, 40).view(), zeros).data, std::vector<float>(8));
    EXPECT_EQ(unpack(zeros).data, std::vector<float>(160));
    EXPECT_TRUE(multiply(Matrix(0, 40).view(), zeros).data.empty());
  }
}

TEST_P(CpuMatmulTest, EveryVariantHasTheSameBits) {
  Matrix x = gaussian(150, 1100);
  for (const DType dtype : {DType::bf16, DType::int4}) {
    const PackedMatrix weights = pack(dtype, gaussian(70, x.columns).view());
    for (const int64_t rows : {1, 150}) {
      const TensorView some = x.view().slice(0, 0, rows);
      const Matrix expected = multiply(some, weights);
      for (int variant = 1; variant < backend().matmul_variants; ++variant) {
        ASSERT_EQ(multiply(some, weights, 2, variant).data, expected.data) << dtype << ", variant " << variant;
      }
    }
  }
}

PLAIT_ON_EVERY_PATH(MatmulTest);
PLAIT_ON_CPU_PATHS(CpuMatmulTest);

}  // namespace
}  // namespace plait::test
