// Rotary embeddings rotate each pair of channels (a, b) by an angle. Modes differ only in where a and b lie.

#include <cmath>
#include <vector>

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/matmul/panels.h"
#include "plait/backend/cpu/kernels/strided_row.h"
#include "plait/backend/rope_angle.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Up to one vector of pairs: `count` pairs of the chunk that starts at channel `chunk`, after the first `skipped`.
struct ChannelPairs {
  int64_t chunk;
  int64_t skipped;
  int64_t count;
};

/// Where a and b lie: in neighbouring chunks of `run` channels, or interleaved, which counts as one pair of chunks.
template <bool kInterleaved>
struct PairLayout {
  int64_t run;

  template <class Typed>
  [[gnu::always_inline]] std::pair<Floats, Floats> load(const Typed& row, ChannelPairs pairs) const {
    if constexpr (kInterleaved) {
      const Floats low = row.load(2 * pairs.skipped, 2 * pairs.count);
      const Floats high = row.load(2 * pairs.skipped + kLanes, 2 * pairs.count - kLanes);
      return {deinterleave<0>(low, high), deinterleave<1>(low, high)};
    }
    return {row.load(pairs.chunk + pairs.skipped, pairs.count),
            row.load(pairs.chunk + pairs.skipped + run, pairs.count)};
  }

  template <class Typed>
  [[gnu::always_inline]] void store(const Typed& row, ChannelPairs pairs, Floats a, Floats b) const {
    if constexpr (kInterleaved) {
      row.store(2 * pairs.skipped, 2 * pairs.count, interleave<0>(a, b));
      row.store(2 * pairs.skipped + kLanes, 2 * pairs.count - kLanes, interleave<1>(a, b));
    } else {
      row.store(pairs.chunk + pairs.skipped, pairs.count, a);
      row.store(pairs.chunk + pairs.skipped + run, pairs.count, b);
    }
  }
};

/// One row's rotation. `Before` is the layout of x, and `After` that of the result and the tables.
template <class Before, class After>
struct Rotation {
  int64_t channels;
  int64_t run;

  template <class Body>
  [[gnu::always_inline]] void for_pairs(const Body& body) const {
    for (int64_t chunk = 0; chunk < channels; chunk += 2 * run) {
      for_lanes(run, [&](int64_t skipped, int64_t count)
                         __attribute__((always_inline)) { body(ChannelPairs{chunk, skipped, count}); });
    }
  }

  /// out = x∘cos + rot(x)∘sin, or backwards, x∘cos - rot(x∘sin).
  template <class Typed, class Table>
  [[gnu::always_inline]] void rotate(bool backwards, Typed x, Table cosines, Table sines, Typed out) const {
    if constexpr (std::is_same_v<Before, PairLayout<false>> && std::is_same_v<Table, DenseRow<DType::bf16>>) {
      if (!backwards && run % kPanel == 0) return rotate_bf16(x.data, cosines.data, sines.data, out.data);
    }
    for_pairs([&](ChannelPairs pairs) __attribute__((always_inline)) {
      const auto [cos_a, cos_b] = After{run}.load(cosines, pairs);
      const auto [sin_a, sin_b] = After{run}.load(sines, pairs);
      if (backwards) {
        const auto [a, b] = After{run}.load(x, pairs);
        Before{run}.store(out, pairs, a * cos_a + b * sin_b, b * cos_b - a * sin_a);
      } else {
        const auto [a, b] = Before{run}.load(x, pairs);
        After{run}.store(out, pairs, a * cos_a - b * sin_a, b * cos_b + a * sin_b);
      }
    });
  }

  /// The usual case. Even and odd channels are rotated apart, which needs no shuffle.
  [[gnu::always_inline]] void rotate_bf16(const std::byte* x, const std::byte* cosines, const std::byte* sines,
                                          std::byte* out) const {
    using Row = DenseRow<DType::bf16>;
    for (int64_t chunk = 0; chunk < channels; chunk += 2 * run) {
      for (int64_t i = chunk; i < chunk + run; i += kPanel) {
        const int64_t at_a = i * Row::kBytes;
        const int64_t at_b = (i + run) * Row::kBytes;
        const Pair<Floats> a = Row::load_two(x + at_a);
        const Pair<Floats> b = Row::load_two(x + at_b);
        const auto write = [&](int64_t at, const Pair<Floats>& own, const Pair<Floats>& turned) {
          const Pair<Floats> cos = Row::load_two(cosines + at);
          const Pair<Floats> sin = Row::load_two(sines + at);
          Row::store_two(out + at, own[0] * cos[0] + turned[0] * sin[0], own[1] * cos[1] + turned[1] * sin[1]);
        };
        write(at_a, a, {-b[0], -b[1]});
        write(at_b, b, a);
      }
    }
  }

  /// dcos += dy∘x and dsin += dy∘rot(x)
  void add_to_tables(const StridedRow& x, const StridedRow& dout, const StridedRow& dcos,
                     const StridedRow& dsin) const {
    for_pairs([&](ChannelPairs pairs) {
      const auto [a, b] = Before{run}.load(x, pairs);
      const auto [da, db] = After{run}.load(dout, pairs);
      const auto [cos_a, cos_b] = After{run}.load(dcos, pairs);
      const auto [sin_a, sin_b] = After{run}.load(dsin, pairs);
      After{run}.store(dcos, pairs, cos_a + da * a, cos_b + db * b);
      After{run}.store(dsin, pairs, sin_a - da * b, sin_b + db * a);
    });
  }
};

template <class Visitor>
void visit_rotation(const ops::Rope& call, const Visitor& visitor) {
  const int64_t channels = call.cos.width();
  if (call.chunks == channels) return visitor(Rotation<PairLayout<true>, PairLayout<true>>{channels, channels / 2});
  if (call.mode == ops::RopeMode::interleave_half)
    return visitor(Rotation<PairLayout<true>, PairLayout<false>>{channels, channels / 2});
  visitor(Rotation<PairLayout<false>, PairLayout<false>>{channels, channels / call.chunks});
}

StridedRow table_row(const ops::Rope& call, const TensorView& table, const RowCursor& cursor) {
  return call.positions ? row_of(table, index_at(call.positions, cursor.offset_in(call.positions))) : cursor(table);
}

/// Rows that lie evenly apart, as the heads of one token do.
struct RowRun {
  StridedRow first;
  int64_t step;  // In bytes.

  RowRun(const StridedRow& first, int64_t stride) : first(first), step(stride * bit_width(first.dtype) / 8) {}
  StridedRow operator[](int64_t i) const { return {first.data + i * step, first.dtype, first.stride, first.size}; }
};

template <class Typed, class Table, class AnyRotation>
void rotate_run(AnyRotation rotation, bool backwards, int64_t count, RowRun x, RowRun cos, RowRun sin, RowRun out) {
  for (int64_t i = 0; i < count; ++i) rotation.template rotate<Typed, Table>(backwards, x[i], cos[i], sin[i], out[i]);
}

void rotate(const ops::Rope& call, bool backwards, const TensorView& x, const TensorView& out) {
  if (x.size() == 0) return;
  const int64_t width = x.width();
  const int64_t channels = call.cos.width();
  const bool in_place = x.data == out.data;
  // Reordering in place would overwrite channels before they were read.
  const bool saves_row = in_place && call.mode == ops::RopeMode::interleave_half;
  const bool dense = row_of(out).is_dense() && row_of(call.cos).is_dense() && row_of(call.sin).is_dense();
  for_row_runs(x.size() / width, width, [&](Interval rows) {
    std::vector<float> saved(saves_row ? width : 0);
    RowCursor cursor(x, rows.begin);
    for (int64_t row = rows.begin, count = 0; row < rows.end; row += count, cursor.advance(count)) {
      const bool picks_rows = call.positions && cursor.run_stride(call.positions) != 0;
      count = saves_row || picks_rows ? 1 : std::min(cursor.run(), rows.end - row);
      const auto table = [&](const TensorView& all) {
        return RowRun(table_row(call, all, cursor), call.positions ? 0 : cursor.run_stride(all));
      };
      RowRun source(cursor(x), cursor.run_stride(x));
      const RowRun target(cursor(out), cursor.run_stride(out));
      if (saves_row) {
        const StridedRow copy{reinterpret_cast<std::byte*>(saved.data()), x.dtype, 1, width};
        copy_row(std::exchange(source.first, copy), copy);
      }
      visit_rotation(call, [&](auto rotation) {
        visit_row_type(dense ? source.first : StridedRow{.stride = 0}, [&]<class Typed>() {
          using Wide = std::conditional_t<std::is_same_v<Typed, StridedRow>, StridedRow, DenseRow<DType::f32>>;
          const auto run = call.cos.dtype == x.dtype ? rotate_run<Typed, Typed, decltype(rotation)>
                                                     : rotate_run<Typed, Wide, decltype(rotation)>;
          run(rotation, backwards, count, source, table(call.cos), table(call.sin), target);
        });
      });
      for (int64_t i = 0; channels < width && !in_place && i < count; ++i) {
        copy_row(source[i].slice(channels, width - channels), target[i].slice(channels, width - channels));
      }
    }
  });
}

/// Each task owns some of the tables' rows, and adds to them in the order of x's rows, so the thread count changes no
/// bit.
void add_table_gradients(const ops::Rope& call, const ops::RopeGradients& gradients) {
  const TensorView& x = call.x;
  const int64_t tasks = x.size() > 0 && gradients.dcos.size() > 0 ? thread_count() : 0;
  parallel_for(tasks, [&](int64_t task) {
    RowCursor cursor(x, 0);
    for (int64_t row = 0; row < x.size() / x.width(); ++row, cursor.advance()) {
      const StridedRow dcos = table_row(call, gradients.dcos, cursor);
      if (std::abs(dcos.data - gradients.dcos.address()) / (4 * dcos.size) % tasks != task) continue;
      visit_rotation(call, [&](auto rotation) {
        rotation.add_to_tables(cursor(x), cursor(gradients.dout), dcos, table_row(call, gradients.dsin, cursor));
      });
    }
  });
}

}  // namespace

void rope(const ops::Rope& call) { rotate(call, /*backwards=*/false, call.x, call.out); }

void rope_backward(const ops::Rope& call, const ops::RopeGradients& gradients) {
  add_table_gradients(call, gradients);
  rotate(call, /*backwards=*/true, gradients.dout, gradients.dx);
}

void rope_table(const RopeTableArgs& args) {
  const int64_t pairs = args.frequencies.shape[1];
  for_rows(std::ssize(args.positions), 2 * pairs, [&](int64_t token) {
    const int32_t regime = args.regimes.empty() ? 0 : args.regimes[token];
    const float* frequencies = args.frequencies.floats(std::min<int64_t>(regime, args.frequencies.shape[0] - 1));
    for (int64_t i = 0; i < pairs; ++i) {
      const float angle = rope_angle(args.positions[token], regime, frequencies[i], args.dynamic, i, pairs);
      *args.cos.floats(token, i) = *args.cos.floats(token, pairs + i) = args.magnitude * std::cos(angle);
      *args.sin.floats(token, i) = *args.sin.floats(token, pairs + i) = args.magnitude * std::sin(angle);
    }
  });
}

}  // namespace plait::cpu::PLAIT_ISA
