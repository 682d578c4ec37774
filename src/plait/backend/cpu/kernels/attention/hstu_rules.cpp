#include "plait/backend/cpu/kernels/attention/hstu_rules.h"

#include <bit>

#include "plait/backend/time_buckets.h"

namespace plait::cpu::PLAIT_ISA {

TimeBuckets::TimeBuckets() {
  uint8_t bucket = 0;
  for (uint64_t gap = 1; gap <= kLongest; gap += std::max<uint64_t>(std::bit_floor(gap) / 4, 1)) {
    while (time_bucket_begin(bucket + 1) <= gap) ++bucket;
    ranges_[range_of(gap)] = {time_bucket_begin(bucket + 1), bucket};
  }
}

const TimeBuckets& TimeBuckets::table() {
  static const TimeBuckets table;
  return table;
}

HstuRow::HstuRow(const StridedAttentionArgs& args, int64_t batch, int64_t head, int64_t query, Interval keys)
    : args_(args),
      hstu_(*args.hstu),
      sequence_(args.sequences[batch]),
      batch_(batch),
      head_(head),
      query_(query),
      length_(sequence_.keys.size() + sequence_.tail.size()),
      keys_(keys) {
  const int64_t end =
      sequence_.first_position + query < sequence_.context ? sequence_.history : query + sequence_.visible.end;
  const bool is_live = query < sequence_.queries.size();
  seen_ = {keys.begin, is_live ? std::clamp(std::min(end, length_), keys.begin, keys.end) : keys.begin};
  hidden_ = sequence_.other_groups(query, hstu_.group_size);
}

void HstuRow::add_bias(float* scores) {
  if (seen_.empty()) return;
  if (args_.call.bias) {
    const StridedRow bias = row_of(args_.call.bias, batch_, head_, query_).slice(seen_.begin, seen_.size());
    Ints hides{};
    read_row(bias, [&](int64_t i, Floats term) {
      hides |= term == -kInfinity;
      store(scores + i, load(scores + i) + term);
    });
    if (any(hides)) hiding_bias_ = bias;
  }
  if (const std::span<const float> bias = hstu_.position_bias; !bias.empty()) {
    const float* first = &bias[bias.size() / 2 + seen_.begin - sequence_.first_position - query_];
    read_row({.data = reinterpret_cast<std::byte*>(const_cast<float*>(first)), .size = seen_.size()},
             [&](int64_t i, Floats term) { store(scores + i, load(scores + i) + term); });
  }
  if (hstu_.time_bias.empty()) return;
  const TimeBuckets& table = TimeBuckets::table();
  const int64_t now = index_of(hstu_.q_times, batch_, sequence_.queries.begin + query_);
  const auto* times =
      reinterpret_cast<const int64_t*>(hstu_.k_times.address(batch_, sequence_.keys.begin + seen_.begin));
  const float* bias = hstu_.time_bias.data();
  const uint8_t last = hstu_.time_bias.size() - 1;
  for (int64_t i = 0, count = seen_.size(), stride = hstu_.k_times.strides[1]; i < count; ++i) {
    scores[i] += bias[buckets_[i] = std::min(table.between(now, times[i * stride]), last)];
  }
}

template <class Use, class Skip>
void HstuRow::for_each_vector(const Use& use, const Skip& skip) const {
  const StridedRow mask =
      seen_.empty() ? StridedRow{} : row_of(hstu_.mask, batch_, head_, query_).slice(keys_.begin, seen_.size());
  const int64_t seen = seen_.size();
  const Interval hidden = overlap(hidden_, seen_) + -keys_.begin;
  const Floats scale = splat(hstu_.scale);
  int64_t i = 0;
  for (const int64_t plain = mask || hiding_bias_ ? 0
                             : hidden.empty()     ? seen
                                                  : hidden.begin;
       i + kLanes <= plain; i += kLanes)
    use(i, scale, std::false_type());
  for (; i < seen; i += kLanes) {
    const Ints key = lane_numbers() + static_cast<int32_t>(i);
    Ints shown = key < static_cast<int32_t>(seen);
    if (!hidden.empty())
      shown &= (key < static_cast<int32_t>(hidden.begin)) | (key >= static_cast<int32_t>(hidden.end));
    if (hiding_bias_) shown &= hiding_bias_.load(i) != -kInfinity;
    use(i, shown ? (mask ? mask.load(i) * scale : scale) : Floats{}, std::true_type());
  }
  for (; i < keys_.size(); i += kLanes) skip(i);
}

namespace {

/// factor·x, but 0 where the factor is 0, even if x is not finite.
template <bool kMayBeZero>
[[gnu::always_inline]] inline Floats times(Floats factor, Floats x, std::bool_constant<kMayBeZero>) {
  return kMayBeZero ? (factor != 0.0F ? factor * x : Floats{}) : factor * x;
}

}  // namespace

void HstuRow::compute_weights(float* scores) {
  add_bias(scores);
  for_each_vector(
      [=, alpha = args_.scale](int64_t i, Floats factor, auto may_be_zero) {
        const Floats x = load(scores + i) * alpha;
        store(scores + i, times(factor, x * sigmoid(x), may_be_zero));
      },
      [=](int64_t i) { store(scores + i, Floats{}); });
}

void HstuRow::differentiate(float* scores, float* dscores, RelativeBiasSums* sums) {
  add_bias(scores);
  for_each_vector(
      [=, alpha = args_.scale](int64_t i, Floats factor, auto may_be_zero) {
        const Floats x = load(scores + i) * alpha;
        const Floats gate = sigmoid(x);
        store(scores + i, times(factor, x * gate, may_be_zero));
        store(dscores + i, times(factor, load(dscores + i) * gate * (1.0F + x * (1.0F - gate)), may_be_zero));
      },
      [=](int64_t i) {
        store(scores + i, Floats{});
        store(dscores + i, Floats{});
      });
  if (sums == nullptr || seen_.empty()) return;
  if (hstu_.dposition_bias != nullptr) {
    sums->by_offset.resize(2 * length_ - 1);
    float* own = &sums->by_offset[length_ - 1 + seen_.begin - sequence_.first_position - query_];
    for_lanes(seen_.size(), [&](int64_t i, int64_t lanes) {
      store_some(own + i, lanes, load_some(own + i, lanes) + load(dscores + i));
    });
  }
  if (hstu_.dtime_bias == nullptr) return;
  sums->by_bucket.resize(hstu_.time_bias.size());
  // Times are mostly in order, so keys come in runs of one bucket.
  for (int64_t begin = 0, end = 0; begin < seen_.size(); begin = end) {
    for (end = begin + 1; end < seen_.size() && buckets_[end] == buckets_[begin];) ++end;
    Floats run{};
    for (int64_t i = begin; i < end; i += kLanes) run += load_some(dscores + i, end - i);
    sums->by_bucket[buckets_[begin]] += sum_lanes(run);
  }
}

void write_relative_gradients(const StridedAttentionArgs& args, std::span<const RelativeBiasSums> all) {
  const HstuWeights& hstu = *args.hstu;
  const auto write = [&](float* out, size_t size, auto member) {
    std::vector<double> total(out != nullptr ? size : 0);
    for (const RelativeBiasSums& sums : all) {
      const auto& own = sums.*member;
      for (size_t i = 0; i < own.size(); ++i) total[(size - own.size()) / 2 + i] += own[i];
    }
    for (size_t i = 0; i < total.size(); ++i) out[i] = static_cast<float>(total[i] * args.scale);
  };
  write(hstu.dposition_bias, hstu.position_bias.size(), &RelativeBiasSums::by_offset);
  write(hstu.dtime_bias, hstu.time_bias.size(), &RelativeBiasSums::by_bucket);
}

}  // namespace plait::cpu::PLAIT_ISA
