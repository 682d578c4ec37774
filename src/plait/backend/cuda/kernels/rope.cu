// Rotary embeddings rotate each pair of channels (a, b) by an angle. Modes differ only in where a and b lie.

#include <cmath>

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/rope_angle.h"

namespace plait::cuda {

void rope_table(const RopeTableArgs& args) {
  const int32_t* positions = args.positions.data();
  const int32_t* regimes = args.regimes.empty() ? nullptr : args.regimes.data();
  const View frequencies(args.frequencies);
  const View cosines(args.cos);
  const View sines(args.sin);
  const int64_t pairs = args.frequencies.width();
  const float magnitude = args.magnitude;
  const int64_t last_set = args.frequencies.shape[0] - 1;
  const DynamicRope dynamic = args.dynamic;
  for_elements(args.cos, [=] PLAIT_LAMBDA(int64_t token, int64_t i) {
    const int32_t regime = regimes != nullptr ? regimes[token] : 0;
    const float frequency = frequencies(regime < last_set ? regime : last_set, i % pairs);
    const float angle = rope_angle(positions[token], regime, frequency, dynamic, i % pairs, pairs);
    cosines(token, i).set(magnitude * cosf(angle));
    sines(token, i).set(magnitude * sinf(angle));
  });
}

void rope(const ops::Rope& call) {
  const int64_t width = call.x.width();
  const int64_t channels = call.cos.width();
  if (call.x.size() == 0) return;
  const int64_t rows = call.x.size() / width;
  if (call.out.data != call.x.data) {
    const auto rest = [&](const TensorView& all) { return all.slice(all.rank - 1, channels, width - channels); };
    convert(rest(call.x), rest(call.out));
  }
  if (channels == 0) return;

  // This mode moves channels, so in place, one thread would write what another has yet to read.
  const bool deinterleaves = call.mode == ops::RopeMode::interleave_half;
  TensorView source = call.x;
  if (deinterleaves && call.out.data == call.x.data) {
    source.data = scratch_bytes(ScratchArea::first, source.size() * bit_width(source.dtype) / 8);
    for (int64_t axis = source.rank - 1, stride = 1; axis >= 0; stride *= source.shape[axis--])
      source.strides[axis] = stride;
    convert(call.x, source);
  }

  const FlatView x(source);
  const FlatView out(call.out);
  const bool picks = static_cast<bool>(call.positions);
  const FlatView positions(call.positions, call.x);
  const FlatView cosines(call.cos, picks ? call.cos : call.x);
  const FlatView sines(call.sin, picks ? call.sin : call.x);
  const int64_t run = channels / call.chunks;
  for_elements(rows, channels / 2, [=] PLAIT_LAMBDA(int64_t row, int64_t pair) {
    const int64_t first = pair / run * 2 * run + pair % run;
    const int64_t second = first + run;
    const float a = x(row, deinterleaves ? 2 * pair : first);
    const float b = x(row, deinterleaves ? 2 * pair + 1 : second);
    const int64_t angles = picks ? positions(row, 0).index() : row;
    out(row, first).set(a * cosines(angles, first) - b * sines(angles, first));
    out(row, second).set(b * cosines(angles, second) + a * sines(angles, second));
  });
}

}  // namespace plait::cuda
