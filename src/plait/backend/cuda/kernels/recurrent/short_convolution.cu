#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/matmul/epilogue.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"

namespace plait::cuda {
namespace {

/// A matrix of f32, which may be absent.
struct ChannelRows {
  ChannelRows(const TensorView& matrix) : data(matrix ? matrix.floats() : nullptr), stride(matrix.strides[0]) {}

  PLAIT_DEVICE float& operator()(int64_t row, int64_t channel) const { return data[row * stride + channel]; }
  PLAIT_DEVICE float value_or(int64_t row, int64_t channel, float absent) const {
    return data != nullptr ? (*this)(row, channel) : absent;
  }

  float* data;
  int64_t stride;
};

/// Each function works on one channel of one sequence.
struct ShortConvolution {
  struct Sequence : BatchedSequence {
    int32_t read;
  };

  PLAIT_DEVICE Sequence sequence_at(int64_t index) const { return {sequences[index], reads[index]}; }

  /// The last sequence that starts at or before this row.
  PLAIT_DEVICE Sequence sequence_of(int64_t row) const {
    int index = 0;
    for (int end = count; end - index > 1;) {
      const int middle = (index + end) / 2;
      (sequences[middle].first_query <= row ? index : end) = middle;
    }
    return sequence_at(index);
  }

  PLAIT_DEVICE float& state(int32_t slot, int row, int64_t channel) const {
    return reinterpret_cast<float*>(states + slot * stride)[row * channels + channel];
  }

  /// u = input_gate·x. Tokens count from the sequence's first query, so those in the state are negative.
  PLAIT_DEVICE float u(const Sequence& sequence, int token, int64_t channel) const {
    const int row = sequence.first_query + token;
    if (token >= 0) return input_gate.value_or(row, channel, 1) * x(row, channel);
    return sequence.length == sequence.queries ? 0 : state(sequence.read, history + token, channel);
  }

  PLAIT_DEVICE void convolve(const Sequence& sequence, int token, int64_t channel) const {
    const int row = sequence.first_query + token;
    float sum = bias.value_or(0, channel, 0);
    for (int j = 0; j <= history; ++j) sum += taps(j, channel) * u(sequence, token - history + j, channel);
    out(row, channel) = output_gate.value_or(row, channel, 1) * activate(activation, sum);
  }

  /// Goes backwards, since the first write may replace the state that the others read.
  PLAIT_DEVICE void save_states(const Sequence& sequence, int64_t channel) const {
    for (int token = sequence.queries - 1; token >= 0; --token) {
      const int32_t slot = writes[sequence.first_query + token];
      for (int j = 0; slot != RecurrentSlots::kNone && j < history; ++j)
        state(slot, j, channel) = u(sequence, token + 1 - history + j, channel);
    }
  }

  ChannelRows x;
  ChannelRows input_gate;
  ChannelRows output_gate;
  ChannelRows taps;
  ChannelRows bias;
  ChannelRows out;
  Activation activation;
  const BatchedSequence* sequences;
  int count;
  const int32_t* reads;
  const int32_t* writes;
  std::byte* states;
  int64_t stride;
  int history;
  int64_t channels;
};

}  // namespace

void short_convolution(const ShortConvolutionArgs& args) {
  const ShortConvolution filter{args.x,
                                args.input_gate,
                                args.output_gate,
                                args.taps,
                                args.bias,
                                args.out,
                                args.activation,
                                args.sequences.data(),
                                static_cast<int>(args.sequences.size()),
                                args.slots.reads.data(),
                                args.slots.writes.data(),
                                args.slots.data,
                                args.slots.stride,
                                static_cast<int>(args.taps.shape[0] - 1),
                                args.x.width()};
  // A prompt's tokens are spread over threads, which must all have read its state before that is replaced.
  const bool decodes = args.x.shape[0] == filter.count;
  if (!decodes) {
    for_elements(args.x, [=] PLAIT_LAMBDA(int64_t row, int64_t channel) {
      const ShortConvolution::Sequence sequence = filter.sequence_of(row);
      filter.convolve(sequence, static_cast<int>(row - sequence.first_query), channel);
    });
  }
  for_elements(filter.count, filter.channels, [=] PLAIT_LAMBDA(int64_t index, int64_t channel) {
    const ShortConvolution::Sequence sequence = filter.sequence_at(index);
    for (int token = 0; decodes && token < sequence.queries; ++token) filter.convolve(sequence, token, channel);
    filter.save_states(sequence, channel);
  });
}

}  // namespace plait::cuda
