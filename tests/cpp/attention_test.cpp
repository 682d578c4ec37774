#include <algorithm>
#include <array>
#include <cmath>

#include "plait/core/integers.h"
#include "support/kernel_test.h"

namespace plait::test {
namespace {

struct Shape {
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t window;
  int32_t bidirectional = 0;  // Capped at each sequence's length.
  bool biased = false;
  float softcap = 0;
  bool sinks = false;
  bool alibi = false;
};

constexpr float kScale = 0.3F;
constexpr int64_t kFarthest = 5;  // Beyond this distance, the position bias is flat.
constexpr std::array kCacheTypes{DType::f32, DType::bf16, DType::f16, DType::int8};

double bias_of(int64_t head, int64_t key_ahead) {
  return std::sin(static_cast<double>(7 * head + 3 * std::clamp(key_ahead, -kFarthest, kFarthest)));
}

/// The last head of three has no sink.
float sink_of(int64_t head) { return head % 3 == 2 ? -INFINITY : 5 - 7 * static_cast<float>(head % 3); }
float alibi_slope_of(int64_t head) { return 0.25F / static_cast<float>(1 + 5 * head); }

/// A key or a value as the cache holds it.
std::vector<double> as_cached(DType dtype, const float* first, int64_t width) {
  std::vector<double> row(first, first + width);
  const float scale =
      std::abs(*std::max_element(first, first + width, [](float a, float b) { return std::abs(a) < std::abs(b); })) /
      127;
  for (double& x : row)
    x = dtype == DType::int8 ? std::nearbyint(static_cast<float>(x) * (1 / scale)) * scale : round_to(dtype, x);
  return row;
}

class AttentionTest : public KernelTest {
 protected:
  /// Caches random sequences in interleaved pages that were full of NaN.
  void cache(DType dtype, Shape shape, const std::vector<int32_t>& lengths) {
    shape_ = shape;
    pages_ = {.dtype = dtype, .heads = shape.kv_heads, .head_dim = shape.head_dim};
    const int64_t offset = 3 * kCacheLine;  // Other blocks' state.
    pages_.stride = offset + round_up(backend().page_bytes(pages_), kCacheLine);
    const int64_t page_tokens = backend().page_tokens;
    pages_each_ = ceil_div(std::ranges::max(lengths), page_tokens);
    // Page -1 stays full of NaN.
    memory_ = backend().allocate((1 + pages_each_ * std::ssize(lengths)) * pages_.stride);
    pages_.data = memory_.data() + pages_.stride + offset;
    backend().copy(memory_.data(), std::vector<uint8_t>(memory_.size(), 0xFF).data(), memory_.size());
    sequences_.clear();
    block_table_.clear();
    for (const int32_t length : lengths) {
      const int64_t first_page = std::ssize(block_table_);
      for (int64_t page = pages_each_ - 1; page >= 0; --page) {
        block_table_.push_back(static_cast<int32_t>(page * std::ssize(lengths) + std::ssize(sequences_)));
      }
      std::vector<int32_t> slots(length);
      for (int64_t i = 0; i < length; ++i) {
        slots[i] = static_cast<int32_t>(block_table_[first_page + i / page_tokens] * page_tokens + i % page_tokens);
      }
      const auto heads = [&](int64_t count) { return gaussian(length, count * shape.head_dim); };
      Tokens& tokens =
          sequences_.emplace_back(Tokens{heads(shape.heads), heads(shape.kv_heads), heads(shape.kv_heads)});
      backend().store_kv({tokens.keys.view().split_last(shape.head_dim),
                          tokens.values.view().split_last(shape.head_dim), slots, pages_});
    }
  }

  /// Attends from the given positions of each sequence, as one ragged batch. Pages that they cannot see are freed.
  Matrix attend(const std::vector<Interval>& positions, int threads) {
    std::vector<BatchedSequence> batch;
    std::vector<int32_t> table(block_table_.size(), -1);
    Matrix queries(0, shape_.heads * shape_.head_dim);
    for (int64_t i = 0; i < std::ssize(positions); ++i) {
      batch.push_back({static_cast<int32_t>(queries.rows), static_cast<int32_t>(positions[i].size()),
                       static_cast<int32_t>(positions[i].end), static_cast<int32_t>(i * pages_each_),
                       std::min(shape_.bidirectional, static_cast<int32_t>(positions[i].end))});
      for (int64_t key = 0; key < positions[i].end; ++key) {
        const int64_t entry = i * pages_each_ + key / backend().page_tokens;
        if (key >= positions[i].begin || sees(positions[i].begin, key)) table[entry] = block_table_[entry];
      }
      const float* first = &sequences_[i].queries(positions[i].begin, 0);
      queries.data.insert(queries.data.end(), first, first + positions[i].size() * queries.columns);
      queries.rows += positions[i].size();
    }
    Matrix out(queries.rows, queries.columns, NAN);
    constexpr int64_t kReach = kFarthest + AttentionArgs::kBiasMargin;
    Matrix bias(shape_.heads, 2 * kReach + 1);
    for (int64_t i = 0; i < std::ssize(bias.data); ++i)
      bias.data[i] = static_cast<float>(bias_of(i / bias.columns, i % bias.columns - kReach));
    const Buffer sinks = for_each_head(shape_.sinks, sink_of);
    const Buffer slopes = for_each_head(shape_.alibi, alibi_slope_of);
    backend().run({threads}, [&] {
      backend().attention({queries.view().split_last(shape_.head_dim), pages_, batch, table, kScale, shape_.window,
                           out.view().split_last(shape_.head_dim), shape_.biased ? bias.view() : TensorView(),
                           std::ranges::max(batch, {}, &BatchedSequence::queries).queries,
                           std::ranges::max(batch, {}, &BatchedSequence::length).length, shape_.softcap,
                           reinterpret_cast<const float*>(sinks.data()),
                           reinterpret_cast<const float*>(slopes.data())});
    });
    return out;
  }

  void expect_float64(DType dtype, Shape shape, const std::vector<Interval>& positions) {
    std::vector<int32_t> lengths(positions.size());
    std::ranges::transform(positions, lengths.begin(), [](Interval each) { return static_cast<int32_t>(each.end); });
    cache(dtype, shape, lengths);
    const Matrix out = attend(positions, 2);
    const float* row = out.data.data();
    for (int64_t sequence = 0; sequence < std::ssize(positions); ++sequence) {
      for (int64_t at = positions[sequence].begin; at < positions[sequence].end; ++at, row += out.columns) {
        for (int64_t head = 0; head < shape.heads; ++head) {
          ASSERT_NO_FATAL_FAILURE(expect_float64(row, sequence, at, head));
        }
      }
    }
  }

  void expect_float64(const float* out, int64_t sequence, int64_t position, int64_t head) const {
    const auto& [queries, keys, values] = sequences_[sequence];
    const int64_t width = shape_.head_dim;
    const int64_t shared = head / (shape_.heads / shape_.kv_heads) * width;
    const bool rounded = rounds_activations(pages_.dtype);
    std::vector<double> sums(width);
    std::vector<double> magnitudes(width);
    double mass = shape_.sinks ? std::exp(double{sink_of(head)}) : 0;
    for (int64_t key = 0; key < keys.rows; ++key) {
      if (!sees(position, key)) continue;
      const auto cached_key = as_cached(pages_.dtype, &keys.data[key * keys.columns + shared], width);
      const auto cached_value = as_cached(pages_.dtype, &values.data[key * values.columns + shared], width);
      double score = 0;
      for (int64_t i = 0; i < width; ++i) {
        score += round_to(rounded ? pages_.dtype : DType::f32, queries(position, head * width + i)) * cached_key[i];
      }
      score *= kScale;
      if (shape_.softcap != 0) score = shape_.softcap * std::tanh(score / shape_.softcap);
      if (shape_.biased) score += bias_of(head, key - position);
      if (shape_.alibi) score -= alibi_slope_of(head) * static_cast<double>(std::abs(key - position));
      const double weight = std::exp(score);
      mass += weight;
      for (int64_t i = 0; i < width; ++i) {
        sums[i] += weight * cached_value[i];
        magnitudes[i] += weight * std::abs(values(key, shared + i));
      }
    }
    // Such instructions take the weights rounded too.
    const double tolerance = 2e-5 + (!rounded ? 0 : pages_.dtype == DType::bf16 ? 0x1p-8 : 0x1p-11);
    for (int64_t i = 0; i < width; ++i) {
      ASSERT_NEAR(out[head * width + i], sums[i] / mass, tolerance * magnitudes[i] / mass)
          << pages_.dtype << ", head_dim " << width << ", position " << position << ", head " << head;
    }
  }

 private:
  struct Tokens {
    Matrix queries;
    Matrix keys;
    Matrix values;
  };

  bool sees(int64_t position, int64_t key) const {
    return key < shape_.bidirectional || (key <= position && (shape_.window == 0 || key > position - shape_.window));
  }

  /// `value(head)` in the back end's memory, or nothing if it is not `wanted`.
  Buffer for_each_head(bool wanted, float (*value)(int64_t)) const {
    if (!wanted) return {};
    std::vector<float> values(shape_.heads);
    for (int64_t head = 0; head < shape_.heads; ++head) values[head] = value(head);
    Buffer memory = backend().allocate(shape_.heads * int64_t{sizeof(float)});
    backend().copy(memory.data(), values.data(), shape_.heads * int64_t{sizeof(float)});
    return memory;
  }

  Shape shape_{};
  KvPages pages_;
  Buffer memory_;
  int64_t pages_each_ = 0;
  std::vector<Tokens> sequences_;
  std::vector<int32_t> block_table_;
};

TEST_P(AttentionTest, EqualsFloat64OnRaggedBatches) {
  const std::vector<Interval> positions{{0, 1}, {0, 33}, {31, 32}, {254, 258}, {513, 514}};
  for (const DType dtype : supported(kCacheTypes)) {
    for (const Shape shape :
         {Shape{1, 1, 1, 0}, Shape{2, 2, 17, 1}, Shape{6, 2, 32, 0}, Shape{13, 1, 8, 33}, Shape{2, 1, 65, 257},
          Shape{1, 1, backend().max_head_dim, 5}, Shape{2, 1, 9, 0, 20, true}, Shape{2, 2, 9, 0, 1000, true}}) {
      expect_float64(dtype, shape, positions);
    }
  }
}

TEST_P(AttentionTest, EqualsFloat64OnLongPrefillsAndOnDecodingAlone) {
  for (const DType dtype : supported(kCacheTypes)) {
    expect_float64(dtype, {2, 1, 64, 0}, {{70, 170}});
    expect_float64(dtype, {1, 1, 128, 100}, {{190, 260}});
    for (const Shape shape : {Shape{2, 2, 64, 0}, Shape{4, 1, 128, 0}, Shape{2, 1, 136, 300, 0, true},
                              Shape{11, 1, 24, 150, 20, false, 2, true, true}, Shape{20, 1, 8, 0}})
      expect_float64(dtype, shape, {{700, 701}, {2, 3}});
  }
}

TEST_P(AttentionTest, SoftcapSinksAndAlibiEqualFloat64) {
  for (const DType dtype : supported(kCacheTypes)) {
    for (const Shape shape : {Shape{.heads = 2, .kv_heads = 1, .head_dim = 17, .softcap = 1.5F},
                              Shape{.heads = 1, .kv_heads = 1, .head_dim = 8, .softcap = 1e4F},
                              Shape{.heads = 4, .kv_heads = 1, .head_dim = 8, .sinks = true},
                              Shape{.heads = 2, .kv_heads = 2, .head_dim = 9, .bidirectional = 20, .alibi = true},
                              Shape{2, 1, 9, 0, 0, true, 2}, Shape{3, 1, 33, 40, 0, true, 2, true, true}}) {
      expect_float64(dtype, shape, {{0, 33}, {254, 258}});
      expect_float64(dtype, shape, {{600, 601}});  // Alone, its keys are split among threads or blocks.
    }
  }
}

TEST_P(AttentionTest, FreedPagesAreNeverRead) {
  for (const DType dtype : supported(kCacheTypes)) {
    // The last two leave a gap between the bidirectional prefix and the window.
    for (const Shape shape : {Shape{1, 1, 8, 1}, Shape{4, 1, 8, 32}, Shape{4, 1, 8, 33}, Shape{2, 1, 8, 300},
                              Shape{1, 1, 8, 20, 5}, Shape{4, 1, 8, 70, 40}}) {
      expect_float64(dtype, shape, {{95, 96}, {96, 97}, {200, 220}});
      expect_float64(dtype, shape, {{650, 651}});
    }
  }
}

TEST_P(AttentionTest, DecodingAndChunksHaveTheBitsOfOnePrefill) {
  if (on_gpu()) GTEST_SKIP() << "Only CPUs promise that.";
  constexpr int32_t kLength = 600;
  for (const DType dtype : kCacheTypes) {
    for (const Shape shape :
         {Shape{3, 1, 20, 0, 0, true}, Shape{3, 1, 20, 270, 0, true}, Shape{3, 1, 20, 270, 0, false, 2, true, true}}) {
      cache(dtype, shape, {kLength});
      const Matrix whole = attend({{0, kLength}}, 1);
      for (int trial = 0; trial < 20; ++trial) {
        const int64_t first = uniform(0, kLength - 1);
        const int64_t end = trial % 2 == 0 ? first + 1 : std::min<int64_t>(first + uniform(2, 40), kLength);
        const Matrix part = attend({{first, end}}, static_cast<int>(uniform(1, 3)));
        ASSERT_TRUE(std::equal(part.data.begin(), part.data.end(), &whole.data[first * whole.columns])) << first;
      }
    }
  }
}

PLAIT_ON_EVERY_PATH(AttentionTest);

}  // namespace
}  // namespace plait::test
