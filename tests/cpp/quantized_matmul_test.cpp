// Weights that arrive quantised, in every kind of format.

#include <cmath>
#include <numeric>

#include "plait/generate/checkpoint/joined_matrix.h"
#include "support/kernel_test.h"

namespace plait::test {
namespace {

std::vector<WeightFormat> stored_formats() {
  constexpr BlockScale kSuper{kF16Number, 256};
  constexpr CodeBook kWideBook{-127, -100, -80, -60, -45, -30, -20, -10, 1, 12, 25, 40, 55, 70, 90, 127};
  std::vector<WeightFormat> formats{
      {integer_number(4), {integer_number(8), 32}, kSuper, Shift::minimum},
      {integer_number(2), {integer_number(8), 16}, kSuper, Shift::minimum},
      {integer_number(5), {kF16Number, 32}, {}, Shift::minimum},
      {integer_number(4), {kBf16Number, 128}, {}, Shift::zero_point},
      {integer_number(8), {kF32Number, 96}, {}, Shift::zero_point},
      {integer_number(8), {kF32Number, 100'000}},
      {.element = integer_number(4), .scale = {kF16Number, 64}, .shift = Shift::zero_point, .has_order = true},
      {kCodeNumber, {integer_number(8), 32}, kSuper, Shift::none, kWideBook},
      {kCodeNumber, {kF16Number, 16}, {}, Shift::none, kWideBook},
      {kCodeNumber, {kBf16Number, 32}, {}, Shift::none, kDoubledFp4},
      {kCodeNumber, {kBf16Number, 16}, {kF32Number, 100'000}, Shift::none, kDoubledFp4},
  };
  for (int bits = 1; bits <= 8; ++bits) {
    for (const int32_t block : {16, 32}) formats.push_back({integer_number(bits), {kF16Number, block}});
  }
  return formats;
}

class QuantizedMatmulTest : public KernelTest {
 protected:
  /// A tensor of random numbers, and the weights that they stand for.
  struct Sample {
    TensorInfo tensor;
    Matrix weights;
  };

  /// With `extreme`, every element of a row is the lowest or the highest.
  Sample make_sample(const WeightFormat& format, int64_t rows, int64_t width, bool extreme = false) {
    auto memory = std::make_shared<QuantizedRows>(format, rows, width);
    QuantizedTensor tensor{format};
    for (int32_t k = 0; format.has_order && k < width; ++k) {
      tensor.order.insert(tensor.order.begin() + uniform(0, k), k);
    }
    const int64_t top = (1 << format.element.bits) - 1;
    Matrix weights(rows, width);
    for (int64_t row = 0; row < rows; ++row) {
      const QuantizedRow own = memory->first(rows)[row];
      for (int64_t k = 0; k < width; ++k) {
        own.elements[k] = extreme ? row % 2 * top : uniform(0, top);
        weights(row, format.has_order ? tensor.order[k] : k) = static_cast<float>(draw_weight(format, own, k));
      }
    }
    tensor.open = [memory, format, rows, width](Interval) {
      return [=](int64_t first, std::span<const QuantizedRow> out) {
        for (const QuantizedRow& target : out) {
          const QuantizedRow source = memory->first(rows)[first++];
          std::copy_n(source.elements, width, target.elements);
          for (const auto numbers : {&QuantizedRow::scales, &QuantizedRow::shifts})
            std::copy_n(source.*numbers, ceil_div(width, format.scale.block), target.*numbers);
          if (!format.super_scale) continue;
          for (const auto numbers : {&QuantizedRow::super_scales, &QuantizedRow::super_minima})
            std::copy_n(source.*numbers, ceil_div(width, format.super_scale.block), target.*numbers);
        }
      };
    };
    return {{.shape = {rows, width}, .blocks = std::make_shared<QuantizedTensor>(tensor)}, weights};
  }

  PackedMatrix pack(const JoinedMatrix& stored, bool gated = false) {
    PackedMatrix matrix{.format = stored.block_format().value(),  // NOLINT(bugprone-unchecked-optional-access)
                        .outputs = stored.outputs() / (gated ? 2 : 1),
                        .inputs = stored.inputs.size(),
                        .gated = gated};
    matrix.data = packed_.emplace_back(backend().allocate(backend().packed_bytes(matrix))).data();
    stored.pack_blocks(backend(), matrix);
    return matrix;
  }

  static JoinedMatrix whole(const Sample& sample) {
    return {{{sample.tensor, {0, sample.weights.rows}}}, {0, sample.weights.columns}};
  }

  static Matrix product(const TensorView& x, const PackedMatrix& weights, int threads = 1) {
    Matrix out(x.shape[0], weights.outputs, NAN);
    // A GPU's variant 1 rounds no weight, however many rows there are.
    const int variant = on_gpu() ? 1 : 0;
    backend().run({threads},
                  [&] { backend().matmul({.x = x, .weights = weights, .out = out.view(), .variant = variant}); });
    return out;
  }

  /// Rounding leaves a lone 1 as it is, so these products are the weights.
  static Matrix read_by_products(const PackedMatrix& matrix) {
    Matrix identity(matrix.inputs, matrix.inputs);
    for (int64_t k = 0; k < matrix.inputs; ++k) identity(k, k) = 1;
    return product(identity.view(), matrix);
  }

  /// The error of rounding activations to 8 bits, at most, as a share of the norms of x and the weights.
  static void expect_product(Matrix x, const Sample& sample, const PackedMatrix& matrix, double share) {
    const Matrix out = product(x.view(), matrix);
    for (int64_t i = 0; i < std::ssize(out.data); ++i) {
      const float* inputs = &x(i / out.columns, 0);
      const float* weights = &sample.weights.data[i % out.columns * x.columns];
      const auto dot = [&](const float* a, const float* b) { return std::inner_product(a, a + x.columns, b, 0.0); };
      const double norms = std::sqrt(dot(inputs, inputs) * dot(weights, weights));
      ASSERT_NEAR(out.data[i], dot(inputs, weights), share * norms + 1e-3) << i;
    }
  }

 private:
  /// Draws the numbers of any block that begins at `k`, and applies the format's formula.
  double draw_weight(const WeightFormat& format, const QuantizedRow& row, int64_t k) {
    const auto draw = [&](NumberType type) {
      return static_cast<float>(uniform(-127, 127)) / (type == integer_number(8) ? 1.0F : 512.0F);
    };
    const int64_t block = k / format.scale.block;
    if (k % format.scale.block == 0) {
      row.scales[block] = draw(format.scale.type);
      row.shifts[block] = format.shift == Shift::minimum
                              ? draw(format.scale.type)
                              : static_cast<float>(uniform(0, (1 << format.element.bits) - 1));
    }
    double scale = row.scales[block];
    double shift = row.shifts[block];
    if (const BlockScale super = format.super_scale) {
      if (k % super.block == 0) row.super_scales[k / super.block] = draw(super.type);
      if (k % super.block == 0) row.super_minima[k / super.block] = draw(super.type);
      scale *= row.super_scales[k / super.block];
      shift *= row.super_minima[k / super.block];
    }
    const int element = row.elements[k];
    if (format.element == kCodeNumber) return scale * format.code_book[element];
    if (format.shift == Shift::minimum) return scale * element + shift;
    return scale * (element - (format.shift == Shift::zero_point ? shift : std::pow(2, format.element.bits - 1)));
  }

  std::vector<Buffer> packed_;
};

TEST_P(QuantizedMatmulTest, EveryWeightIsHeldAsItWasStored) {
  for (const WeightFormat& format : stored_formats()) {
    SCOPED_TRACE(format);
    const Sample sample = make_sample(format, 37, 299);
    const PackedMatrix matrix = pack(whole(sample));
    const Matrix by_products = read_by_products(matrix);
    std::vector<int32_t> ids(37);
    std::iota(ids.begin(), ids.end(), 0);
    Matrix embedded(37, 299);
    backend().embed({.table = matrix, .ids = ids, .out = embedded.view()});
    Matrix dequantized(37, 299);
    dequantize(*sample.tensor.blocks, 299, {0, 37}, {0, 299}, dequantized.view());
    ASSERT_EQ(dequantized.data, sample.weights.data);
    ASSERT_EQ(embedded.data, sample.weights.data);
    const double rounding = 1e-6 * std::ranges::max(sample.weights.data);
    for (int64_t i = 0; i < std::ssize(embedded.data); ++i)
      ASSERT_NEAR(by_products(i % 299, i / 299), sample.weights.data[i], rounding) << i;
  }
}

TEST_P(QuantizedMatmulTest, SumsSurviveTheWorstInputs) {
  // All of a group's products have one sign, and for each size of pair some row is at the bound.
  Matrix x(32, 32);
  for (int64_t i = 0; i < std::ssize(x.data); ++i) x.data[i] = i % 32 <= i / 32 ? (i / 64 % 2 == 0 ? 1.0F : -1.0F) : 0;
  for (const WeightFormat& format : stored_formats()) {
    SCOPED_TRACE(format);
    if (format.shift != Shift::none) continue;  // A shift may cancel the levels, but not their error.
    const Sample sample = make_sample(format, 8, 32, /*extreme=*/true);
    expect_product(x, sample, pack(whole(sample)), 0.012);
  }
}

TEST_P(QuantizedMatmulTest, RowsAreCloseAndHaveTheSameBitsHoweverTheyAreBlocked) {
  Matrix x = gaussian(28, 700);
  for (const WeightFormat& format : stored_formats()) {
    SCOPED_TRACE(format);
    const Sample sample = make_sample(format, 70, 700);
    const PackedMatrix matrix = pack(whole(sample));
    expect_product(x, sample, matrix, 0.002);
    if (on_gpu()) continue;  // Only CPUs promise the same bits.
    const Matrix together = product(x.view(), matrix, 2);
    for (int64_t first = 0, count = 1; first + count <= x.rows; first += count++) {
      const Matrix few = product(x.view().slice(0, first, count), matrix);
      ASSERT_TRUE(std::equal(few.data.begin(), few.data.end(), &together.data[first * 70])) << count;
    }
  }
}

TEST_P(QuantizedMatmulTest, ForManyRowsAGpuRoundsEachWeightToBf16) {
  if (!on_gpu()) GTEST_SKIP() << "CPUs never do.";
  Matrix identity(270, 270);
  for (int64_t k = 0; k < identity.rows; ++k) identity(k, k) = 1;
  for (const WeightFormat& format : stored_formats()) {
    SCOPED_TRACE(format);
    const Sample sample = make_sample(format, 19, 270);
    Matrix out(270, 19, NAN);
    backend().matmul({.x = identity.view(), .weights = pack(whole(sample)), .out = out.view()});
    for (int64_t i = 0; i < std::ssize(out.data); ++i)
      ASSERT_EQ(out(i % 270, i / 270), round_to(DType::bf16, sample.weights.data[i])) << i;
  }
}

TEST_P(QuantizedMatmulTest, PartsAreJoinedGatedAndCutBetweenBlocks) {
  const WeightFormat format{integer_number(4), {kF16Number, 128}, {}, Shift::zero_point};
  const Sample gate = make_sample(format, 50, 384);
  const Sample up = make_sample(format, 60, 384);
  JoinedMatrix stored{{{gate.tensor, {5, 50}}, {up.tensor, {0, 20}}, {up.tensor, {35, 60}}}, {96, 384}};
  const Matrix out = read_by_products(pack(stored, /*gated=*/true));
  for (int64_t i = 0; i < std::ssize(out.data); ++i) {
    const int64_t output = i % 45;
    const int64_t input = 96 + i / 45;
    ASSERT_NEAR(out.data[i], gate.weights(5 + output, input) * up.weights(output + (output < 20 ? 0 : 15), input),
                1e-4);
  }
  stored.inputs.begin = 8;
  EXPECT_FALSE(stored.block_format());
}

PLAIT_ON_EVERY_PATH(QuantizedMatmulTest);

}  // namespace
}  // namespace plait::test
