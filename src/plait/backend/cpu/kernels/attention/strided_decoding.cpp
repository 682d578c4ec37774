#include "plait/backend/cpu/kernels/attention/strided_decoding.h"

#include "plait/backend/cpu/kernels/attention/strided_head.h"
#include "plait/backend/cpu/kernels/matmul/in_place_products.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

using DecodingHead = StridedHead<F32Format>;

/// The most rows of one KV head, and the most KV heads in a task.
constexpr int64_t kMostDecodingRows = 2 * int64_t{kInPlaceRows};
constexpr int64_t kHeadsTogether = 8;

thread_local Buffer span_parts;
thread_local Buffer span_memory;

/// One span of one sequence, for some KV heads. Each of their rows gets an accumulator in `parts`.
class DecodedSpan {
 public:
  DecodedSpan(const StridedAttentionArgs& args, const ScoreRules& rules, int64_t batch, Interval heads, int64_t span,
              float* parts)
      : args_(args),
        rules_(rules),
        batch_(batch),
        heads_(heads),
        rows_(head_at(0).rows()),
        pages_(overlap(covering(head_at(0).visible_keys({0, rows_}), kPageTokens), pages_of_span(span))),
        key_width_(args.call.k.values.width()),
        width_(args.call.v.values.width()),
        stride_(SoftmaxAccumulator::floats_needed(width_)),
        parts_(parts),
        queries_(ensure_capacity<float>(span_memory, heads.size() * rows_ * (key_width_ + 2 * kSpanTokens))),
        scores_(queries_ + heads.size() * rows_ * key_width_),
        weights_(scores_ + heads.size() * rows_ * kSpanTokens) {}

  void attend() const {
    const DType dtype = args_.call.k.values.dtype;
    for_each_row([&](const DecodingHead& head, int64_t row, int64_t index) {
      float* query = queries_ + index * key_width_;
      if (!head.has_query(row)) return void(std::fill_n(query, key_width_, 0.0F));
      arrange_row(row_of(args_.call.q.values, batch_, head.place(row), head.head(row)), dtype, query);
    });
    for_each_tile(KvSource::Operand::keys,
                  [&]<DType kDtype, int kRows>(const RowBundle& keys, int64_t index, int64_t key) {
                    dot_with_bundle<kDtype, kRows>(queries_ + index * key_width_, key_width_, keys,
                                                   scores_ + index * kSpanTokens + key, kSpanTokens);
                  });
    for_each_row([&](const DecodingHead& head, int64_t row, int64_t index) {
      std::fill_n(parts_ + index * stride_, width_, 0.0F);
      head.compute_weights(row, scores_ + index * kSpanTokens, keys_of(pages_), {parts_ + index * stride_, width_},
                           [&](int64_t page, const DenseInput& weights) {
                             store(weights_ + index * kSpanTokens + page * kPageTokens, weights);
                           });
    });
    for_each_tile(KvSource::Operand::values,
                  [&]<DType kDtype, int kRows>(const RowBundle& values, int64_t index, int64_t key) {
                    add_weighted_bundle<kDtype, kRows>(weights_ + index * kSpanTokens + key, kSpanTokens, values,
                                                       parts_ + index * stride_, stride_, width_);
                  });
    for_each_row([&](const DecodingHead& head, int64_t /*row*/, int64_t index) {
      restore_row(parts_ + index * stride_, width_, dtype);
      if (!all_finite<F32Format>(parts_ + index * stride_, width_)) sum_seen_values(head, index);
    });
  }

 private:
  DecodingHead head_at(int64_t own) const {
    return {args_, rules_, batch_ * args_.call.k.values.shape[2] + heads_.begin + own};
  }

  /// Calls `visit(head, row within the head, row among all the heads')`.
  void for_each_row(const auto& visit) const {
    for (int64_t own = 0; own < heads_.size(); ++own) {
      const DecodingHead head = head_at(own);
      for (int64_t row = 0; row < rows_; ++row) visit(head, row, own * rows_ + row);
    }
  }

  /// Calls `visit<type, rows>(bundle, first row among all the heads', first key within the span)` in the order of
  /// memory. Past the last key, a bundle repeats that key, whose scores are then hidden.
  void for_each_tile(KvSource::Operand operand, const auto& visit) const {
    const bool is_keys = operand == KvSource::Operand::keys;
    const TensorView& tensor = is_keys ? args_.call.k.values : args_.call.v.values;
    const int64_t head_bytes = tensor.strides[2] * bit_width(tensor.dtype) / 8;
    std::array<const std::byte*, kSpanTokens + kPageTokens> tokens;
    const auto list = [&](KvSource::Operand part, int64_t page, int64_t first) {
      const GatheredRows rows = KvSource(args_, part, batch_, heads_.begin).page(page);
      for (int64_t i = 0; i < kPageTokens; ++i)
        tokens[first + i] = rows.rows > 0 ? rows.address(std::min(i, rows.rows - 1)) : tokens[0];
    };
    for (int64_t i = 0; i < pages_.size(); ++i) list(operand, pages_.begin + i, i * kPageTokens);
    // Only to prefetch: the span's values follow its keys, and the next span's keys follow those.
    list(is_keys ? KvSource::Operand::values : KvSource::Operand::keys, is_keys ? pages_.begin : pages_.end,
         pages_.size() * kPageTokens);

    RowBundle bundle;
    for (int64_t key = 0; key < pages_.size() * kPageTokens; key += kLanes) {
      // The next tokens are prefetched in the order of memory, which is a token's heads and then the next token's.
      int64_t next_token = key + kLanes;
      int64_t next_head = 0;
      for (int64_t own = 0; own < heads_.size(); ++own) {
        for (int n = 0; n < kLanes; ++n) {
          bundle.rows[n] = tokens[key + n] + own * head_bytes;
          bundle.upcoming[n] = tokens[next_token] + next_head * head_bytes;
          if (++next_head < heads_.size()) continue;
          next_head = 0;
          ++next_token;
        }
        for (int64_t row = 0; row < rows_; row += kInPlaceRows) {
          visit_in_place_tile(tensor.dtype, rows_ - row, [&]<DType kDtype, int kRows>() {
            visit.template operator()<kDtype, kRows>(bundle, own * rows_ + row, key);
          });
        }
      }
    }
  }

  /// Sums a row's values again, in the same order, and takes NaN and infinity only from the keys that it sees.
  [[gnu::noinline]] void sum_seen_values(const DecodingHead& head, int64_t index) const {
    float* sums = parts_ + index * stride_;
    std::fill_n(sums, width_, 0.0F);
    const KvSource source(args_, KvSource::Operand::values, batch_, heads_.begin + index / rows_);
    for (int64_t page = 0; page < pages_.size(); ++page) {
      const GatheredRows values = source.page(pages_.begin + page);
      for (int64_t key = 0; key < values.rows; ++key) {
        const int64_t at = index * kSpanTokens + page * kPageTokens + key;
        if (head.sign_of_weight(scores_[at]) == 0) continue;
        read_row({const_cast<std::byte*>(values.address(key)), values.dtype, 1, width_}, [&](int64_t i, Floats value) {
          store(sums + i, fma(value, abs(value) < kInfinity ? splat(weights_[at]) : splat(1.0F), load(sums + i)));
        });
      }
    }
  }

  const StridedAttentionArgs& args_;
  const ScoreRules& rules_;
  int64_t batch_;
  Interval heads_;
  int64_t rows_;  // Of each head.
  Interval pages_;
  int64_t key_width_;
  int64_t width_;
  int64_t stride_;  // The floats from one accumulator to the next.
  float* parts_;
  // These three have a row for each row of each head.
  float* queries_;
  float* scores_;
  float* weights_;
};

struct DecodedSequence {
  Interval spans;
  int64_t first_span;  // Among the spans of all sequences.
};

}  // namespace

bool suits_decoding(const StridedAttentionArgs& args) {
  const ops::Attention& call = args.call;
  const auto is_plain = [&](const ops::Quantized& tensor) {
    return is_dense(tensor) && tensor.values.dtype == call.q.values.dtype && tensor.values.width() % kPanel == 0;
  };
  const int64_t group = call.q.values.shape[2] / std::max<int64_t>(call.k.values.shape[2], 1);
  const auto is_short = [&](const StridedSequence& each) {
    return each.query_places.size() * group <= kMostDecodingRows;
  };
  return args.hstu == nullptr && !call.k_prefix.values && !call.q.scale && !call.q.offset && is_plain(call.k) &&
         is_plain(call.v) && std::ranges::all_of(args.sequences, is_short);
}

void attend_decoding(const StridedAttentionArgs& args, const ScoreRules& rules) {
  const int64_t heads = args.call.k.values.shape[2];
  const int64_t width = args.call.v.values.width();
  const int64_t stride = SoftmaxAccumulator::floats_needed(width);
  if (heads == 0) return;
  std::vector<DecodedSequence> sequences;
  int64_t spans = 0;
  int64_t most_rows = 0;
  for (int64_t batch = 0; batch < std::ssize(args.sequences); ++batch) {
    const DecodingHead head(args, rules, batch * heads);
    sequences.push_back(
        {head.rows() > 0 ? covering(head.visible_keys({0, head.rows()}), kSpanTokens) : Interval{}, spans});
    spans += sequences.back().spans.size();
    most_rows = std::max(most_rows, head.rows());
  }
  const int64_t span_floats = heads * most_rows * stride;
  float* const parts = ensure_capacity<float>(span_parts, spans * span_floats);

  const int64_t head_runs = ceil_div(heads, kHeadsTogether);
  parallel_for(spans * head_runs, [&](int64_t task) {
    const int64_t span = task / head_runs;
    const auto sequence = std::ranges::upper_bound(sequences, span, {}, &DecodedSequence::first_span) - 1;
    const int64_t batch = sequence - sequences.begin();
    const Interval own = share(heads, head_runs, task % head_runs);
    const int64_t rows = DecodingHead(args, rules, batch * heads).rows();
    DecodedSpan(args, rules, batch, own, sequence->spans.begin + span - sequence->first_span,
                parts + span * span_floats + own.begin * rows * stride)
        .attend();
  });
  parallel_for(std::ssize(sequences) * heads, [&](int64_t index) {
    const DecodingHead head(args, rules, index);
    const auto [own_spans, first_span] = sequences[index / heads];
    const SoftmaxAccumulator total(ensure_capacity<float>(span_memory, stride), width);
    for (int64_t row = 0; row < head.rows(); ++row) {
      total.start(head.sink(row));
      for (int64_t span = first_span; span < first_span + own_spans.size(); ++span)
        total.fold({parts + span * span_floats + (index % heads * head.rows() + row) * stride, width});
      head.write(row, total);
    }
  });
}

}  // namespace plait::cpu::PLAIT_ISA
