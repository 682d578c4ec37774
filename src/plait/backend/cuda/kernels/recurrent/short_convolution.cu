#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/matmul/epilogue.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

/// One channel of u = input_gate·x, for the tokens of a batch and those in the states.
struct GatedInput {
  explicit GatedInput(const ShortConvolutionArgs& args)
      : x(args.x),
        gate(args.input_gate),
        sequences(args.sequences.data()),
        reads(args.slots.reads.data()),
        states(args.slots.data),
        stride(args.slots.stride),
        history(args.taps.shape[0] - 1),
        channels(args.x.width()) {}

  PLAIT_DEVICE float& state(int32_t slot, int64_t row, int64_t channel) const {
    return reinterpret_cast<float*>(states + slot * stride)[row * channels + channel];
  }

  /// Tokens count from the sequence's first query, so those in the state are negative.
  PLAIT_DEVICE float operator()(int64_t index, int64_t token, int64_t channel) const {
    const BatchedSequence sequence = sequences[index];
    const int64_t row = sequence.first_query + token;
    if (token >= 0) return (gate ? static_cast<float>(gate(row, channel)) : 1) * x(row, channel);
    return sequence.length == sequence.queries ? 0 : state(reads[index], history + token, channel);
  }

  View x;
  View gate;
  const BatchedSequence* sequences;
  const int32_t* reads;
  std::byte* states;
  int64_t stride;
  int64_t history;
  int64_t channels;
};

}  // namespace

void short_convolution(const ShortConvolutionArgs& args) {
  const GatedInput u(args);
  const int64_t count = std::ssize(args.sequences);
  const View taps(args.taps);
  const View bias(args.bias);
  const View output_gate(args.output_gate);
  const View out(args.out);
  const Activation activation = args.activation;
  for_elements(args.x, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    int64_t index = 0;  // Of the last sequence that starts at or before this row.
    for (int64_t end = count; end - index > 1;) {
      const int64_t middle = (index + end) / 2;
      (u.sequences[middle].first_query <= row ? index : end) = middle;
    }
    const int64_t token = row - u.sequences[index].first_query;
    float sum = bias ? static_cast<float>(bias(0, i)) : 0;
    for (int64_t j = 0; j <= u.history; ++j) sum += taps(j, i) * u(index, token - u.history + j, i);
    out(row, i).set((output_gate ? static_cast<float>(output_gate(row, i)) : 1) * activate(activation, sum));
  });

  const int32_t* writes = args.slots.writes.data();
  for_elements(count, u.channels, [=] PLAIT_LAMBDA(int64_t index, int64_t i) {
    // Backwards, since the first write may replace the state that the others read.
    for (int64_t token = u.sequences[index].queries - 1; token >= 0; --token) {
      const int32_t slot = writes[u.sequences[index].first_query + token];
      for (int64_t j = 0; slot != RecurrentSlots::kNone && j < u.history; ++j) {
        u.state(slot, j, i) = u(index, token + 1 - u.history + j, i);
      }
    }
  });
}

}  // namespace plait::cuda
