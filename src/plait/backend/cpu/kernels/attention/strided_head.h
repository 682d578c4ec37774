#pragma once

// One head of attention over a caller's tensors. A task packs a span's pages as it first needs them.

#include <cmath>

#include "plait/backend/cpu/kernels/attention/dropout.h"
#include "plait/backend/cpu/kernels/attention/hstu_rules.h"
#include "plait/backend/cpu/kernels/attention/score_modifier.h"
#include "plait/backend/cpu/kernels/attention/strided_sources.h"

namespace plait::cpu::PLAIT_ISA {

inline thread_local Buffer packed_pages;

template <class Format>
class StridedTiles {
 public:
  using Block = typename Format::Block;

  /// A `shared` loader keeps all pages of a span packed, for the next tile of rows. Otherwise it keeps only one page,
  /// which stays in L1.
  StridedTiles(const StridedAttentionArgs& args, int64_t batch, int64_t head, bool shared)
      : keys_(args, KvSource::Operand::keys, batch, head),
        values_(args, KvSource::Operand::values, batch, head),
        slot_mask_(shared ? kSpanPages - 1 : 0),
        key_blocks_(round_up(args.call.k.values.width(), kBlock) / kPanel),
        value_blocks_(round_up(args.call.v.values.width(), kBlock) / kPanel),
        memory_(ensure_capacity<Block>(packed_pages, kSpanPages * (key_blocks_ + value_blocks_))) {
    for (auto& pages : packed_page_) pages.fill(-1);
  }

  Block* stored_keys(int64_t page) const { return memory_ + (page & slot_mask_) * (key_blocks_ + value_blocks_); }
  Block* stored_values(int64_t page) const { return stored_keys(page) + key_blocks_; }

  const Block* keys(int64_t page) {
    if (std::exchange(packed_page_[0][page & slot_mask_], page) != page) {
      load(keys_.page(page), upcoming(keys_, values_, page, 0), [&](const GatheredRows& rows, const auto& between) {
        pack_by_position<Format>(stored_keys(page), rows, between);
      });
    }
    return stored_keys(page);
  }

  const Block* values(int64_t page) {
    if (std::exchange(packed_page_[1][page & slot_mask_], page) != page) {
      load(values_.page(page), upcoming(values_, keys_, page, kSpanPages),
           [&](const GatheredRows& rows, const auto& between) {
             pack_by_channel<Format>(stored_values(page), 1, rows, between);
           });
    }
    return stored_values(page);
  }

 private:
  /// Gathers and packs a page. The prefetching of `later` is spread over both steps, so that memory is never idle.
  static void load(GatheredRows rows, const GatheredRows& later, const auto& pack) {
    constexpr int64_t kHalf = kPageTokens / 2;
    PageBuffer copy;
    rows.gather(copy.data(), later, kHalf);
    pack(rows, [&](int64_t part, int64_t parts) { later.prefetch(share(kHalf, parts, part) + kHalf); });
  }

  /// The page to prefetch. Attention reads a span's keys, then its values, and then the next span's keys.
  static GatheredRows upcoming(const KvSource& own, const KvSource& other, int64_t page, int64_t jump) {
    constexpr int64_t kAhead = 2;
    return page % kSpanPages + kAhead < kSpanPages ? own.page(page + kAhead)
                                                   : other.page(page + kAhead - kSpanPages + jump);
  }

  KvSource keys_;
  KvSource values_;
  int64_t slot_mask_;
  int64_t key_blocks_;
  int64_t value_blocks_;
  Block* memory_;
  std::array<std::array<int64_t, kSpanPages>, 2> packed_page_;
};

/// An `AttentionHead` over a caller's tensors. Its rows include the padding, which sees no key.
template <class WorkingFormat>
class StridedHead {
 public:
  using Args = StridedAttentionArgs;
  using Format = WorkingFormat;
  /// With this many tiles, packing a span takes a few percent of the time that multiplying by it does.
  static constexpr int64_t kTilesPerTask = 288 / Format::kMaxRows;

  StridedHead(const Args& args, const ScoreRules& rules, int64_t index)
      : args_(args),
        call_(args.call),
        batch_(index / call_.k.values.shape[2]),
        kv_head_(index % call_.k.values.shape[2]),
        group_(call_.q.values.shape[2] / call_.k.values.shape[2]),
        sequence_(args.sequences[batch_]),
        modifier_(rules, args, batch_) {}

  int64_t rows() const { return sequence_.query_places.size() * group_; }
  Interval visible_keys(Interval rows) const { return modifier_.visible_keys(queries(rows)); }

  Interval trim_pages(Interval rows, Interval pages) const {
    return modifier_.trim_pages({kv_head_ * group_, (kv_head_ + 1) * group_}, queries(rows), pages);
  }

  void prepare_queries(typename Format::InputBlock* inputs, Interval rows) const {
    GatheredRows source(call_.q);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (!has_query(row)) {
        source.add_zero_row();
      } else {
        source.add(call_.q, batch_, place(row), head(row));
      }
    }
    prepare_tile<Format>(inputs, rows.size(), source);
  }

  StridedTiles<Format> tile_loader(bool shared) const { return {args_, batch_, kv_head_, shared}; }

  template <class Use>
  void compute_weights(int64_t row, float* scores, Interval keys, const SoftmaxAccumulator& accumulator,
                       const Use& use) const {
    const int64_t query = this->query(row);
    const int64_t pages = keys.size() / kPageTokens;
    if (args_.hstu != nullptr) {
      HstuRow(args_, batch_, head(row), query, keys).compute_weights(scores);
      return accumulator.use_raw_weights(scores, pages, use);
    }
    const float scale = modifier_.modify(head(row), query, scores, keys);
    const bool drops = Dropout::applies(call_) && modifier_.has_query(query);
    if (!drops && !call_.p_scale) return accumulator.compute_weights(scores, pages, scale, use);

    const auto dropout = drops ? std::optional(Dropout(call_, batch_, head(row), query)) : std::nullopt;
    accumulator.compute_weights(scores, pages, scale, [&](int64_t page, DenseInput weights) {
#pragma GCC unroll 8
      for (int i = 0; i < kBlock / kLanes; ++i) {
        if (call_.p_scale) weights[i] = to_level(weights[i] * *call_.p_scale) / *call_.p_scale;
        if (dropout) weights[i] *= dropout->factors(keys.begin + page * kPageTokens + i * kLanes);
      }
      use(page, weights);
    });
  }

  float sink(int64_t row) const { return modifier_.sink(head(row), query(row)); }

  /// HSTU's modified scores are its weights, which may be negative.
  float sign_of_weight(float score) const {
    if (args_.hstu != nullptr) return score == 0 ? 0 : std::copysign(1.0F, score);
    return score == -kInfinity ? 0 : 1;
  }

  /// One head's results lie far apart, where the CPU's own prefetching does not follow.
  void prefetch_results(Interval rows) const {
    const int64_t bytes = call_.out.width() * bit_width(call_.out.dtype) / 8;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const std::byte* out = call_.out.address(batch_, place(row), head(row));
      for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch_line(out + i);
    }
  }

  void write(int64_t row, const SoftmaxAccumulator& total) const {
    if (args_.hstu != nullptr) total.set_normalized(0);
    const StridedRow out = row_of(call_.out, batch_, place(row), head(row));
    const auto mean = total.mean();
    if (call_.quant.scale || call_.quant.offset) {
      const StridedRow scale = row_of(call_.quant.scale, head(row));
      const StridedRow offset = row_of(call_.quant.offset, head(row));
      write_row(out, [&](int64_t i) { return requantize(mean(i), scale, offset, i); });
    } else {
      write_row(out, mean);
    }
    if (call_.lse) *reinterpret_cast<float*>(call_.lse.address(batch_, head(row), place(row))) = total.log_sum_exp();
  }

  bool has_query(int64_t row) const { return modifier_.has_query(query(row)); }
  int64_t batch() const { return batch_; }
  int64_t place(int64_t row) const { return sequence_.query_places.begin + row / group_; }
  int64_t head(int64_t row) const { return kv_head_ * group_ + row % group_; }
  int64_t query(int64_t row) const { return place(row) - sequence_.queries.begin; }
  Interval queries(Interval rows) const { return {query(rows.begin), query(rows.end - 1) + 1}; }

 private:
  const Args& args_;
  const ops::Attention& call_;
  int64_t batch_;
  int64_t kv_head_;
  int64_t group_;
  const StridedSequence& sequence_;
  ScoreModifier modifier_;
};

static_assert(MayHideNonFinite<StridedHead<F32Format>>);

}  // namespace plait::cpu::PLAIT_ISA
