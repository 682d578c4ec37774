// Attention over a caller's tensors, and the merging of its parts.

#include <cmath>

#include "plait/backend/cpu/kernels/attention/lse_remainders.h"
#include "plait/backend/cpu/kernels/attention/strided_decoding.h"
#include "plait/backend/cpu/kernels/attention/strided_head.h"
#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Below 256, rounding an lse changes its weights by less than one part in 100,000.
bool is_large(float lse) { return std::abs(lse) >= 256 && std::isfinite(lse); }

/// Finds the `LseRemainders` of the rows with a large lse, and passes over the others.
template <class WorkingFormat>
class LseRemainderHead : public StridedHead<WorkingFormat> {
 public:
  struct Args {
    const StridedAttentionArgs& attention;
    std::span<std::vector<float>> by_sequence;
  };

  LseRemainderHead(const Args& args, const ScoreRules& rules, int64_t index)
      : StridedHead<WorkingFormat>(args.attention, rules, index),
        lse_(args.attention.call.lse),
        live_(args.attention.sequences[this->batch()].queries),
        remainders_(args.by_sequence[this->batch()]) {}

  Interval visible_keys(Interval rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (is_large(lse(row))) return StridedHead<WorkingFormat>::visible_keys(rows);
    }
    return {};
  }

  void write(int64_t row, const SoftmaxAccumulator& total) const {
    const float rounded = lse(row);
    if (!is_large(rounded)) return;
    // A remainder too large to be a rounding error means that the caller's lse covers other keys too, as in ring
    // attention.
    const float remainder = total.log_sum_exp_minus(rounded);
    if (std::abs(remainder) <= std::abs(rounded) * std::numeric_limits<float>::epsilon())
      remainders_[(this->place(row) - live_.begin) * lse_.shape[1] + this->head(row)] = remainder;
  }

 private:
  float lse(int64_t row) const {
    const int64_t place = this->place(row);
    return live_.begin <= place && place < live_.end ? row_of(lse_, this->batch(), this->head(row))[place] : 0;
  }

  const TensorView& lse_;
  Interval live_;
  std::span<float> remainders_;
};

}  // namespace

LseRemainders::LseRemainders(const StridedAttentionArgs& args, const ScoreRules& rules)
    : heads_(args.call.q.values.shape[2]), by_sequence_(args.sequences.size()) {
  if (args.hstu != nullptr) return;
  bool needed = false;
  for (int64_t batch = 0; batch < std::ssize(by_sequence_); ++batch) {
    const Interval live = args.sequences[batch].queries;
    bool has_large = false;
    for (int64_t head = 0; head < heads_; ++head) {
      const StridedRow lses = row_of(args.call.lse, batch, head);
      for (int64_t place = live.begin; place < live.end; ++place) has_large |= is_large(lses[place]);
    }
    if (has_large) by_sequence_[batch].resize(live.size() * heads_);
    needed |= has_large;
  }
  if (!needed) return;
  visit_working_format(args.call.q.values.dtype, [&]<class Format>(Format) {
    const typename LseRemainderHead<Format>::Args both{args, by_sequence_};
    const AttentionKernel<LseRemainderHead<Format>> attention(both, rules, args.call.q.values.width(),
                                                              /*value_width=*/0);
    attention.run(std::ssize(args.sequences) * args.call.k.values.shape[2]);
  });
}

void strided_attention(const StridedAttentionArgs& args) {
  const ops::Attention& call = args.call;
  const auto rules = ScoreRules::of(args);
  if (suits_decoding(args)) return attend_decoding(args, rules);
  visit_working_format(call.q.values.dtype, [&]<class Format>(Format) {
    const AttentionKernel<StridedHead<Format>> attention(args, rules, call.q.values.width(), call.out.width());
    attention.run(std::ssize(args.sequences) * call.k.values.shape[2]);
  });
}

void merge_attention(const ops::MergeAttention& call) {
  const int64_t parts = call.outs.shape[0];
  const int64_t places = call.out.shape[1];
  const int64_t heads = call.out.shape[2];
  const int64_t width = call.out.width();
  for_rows(call.out.shape[0] * places * heads, parts * width, [&](int64_t row) {
    const int64_t b = row / heads / places;
    const int64_t place = row / heads % places;
    const int64_t head = row % heads;
    const int64_t padded = round_up(width, kLanes);
    alignas(kCacheLine) std::array<std::array<float, SoftmaxAccumulator::floats_needed(ops::Attention::kMaxHeadDim)>, 2>
        memory;
    const SoftmaxAccumulator total(memory[0].data(), padded);
    const SoftmaxAccumulator next(memory[1].data(), padded);
    total.start();
    for (int64_t part = 0; part < parts; ++part) {
      const float lse = row_of(call.lses, part, b, head)[place];
      if (lse == -kInfinity) continue;
      read_row(row_of(call.outs[part], b, place, head), [&](int64_t i, Floats x) { store(&memory[1][i], x); });
      next.set_normalized(lse);
      total.fold(next);
    }
    write_row(row_of(call.out, b, place, head), total.mean());
    if (call.lse) *reinterpret_cast<float*>(call.lse.address(b, head, place)) = total.log_sum_exp();
  });
}

}  // namespace plait::cpu::PLAIT_ISA
