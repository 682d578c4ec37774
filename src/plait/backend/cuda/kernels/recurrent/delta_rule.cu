// The gated delta rule. The columns of a state do not affect each other, so a block takes a strip of them through all
// of a sequence's tokens, and keeps them in registers meanwhile. In memory, a state is [value channels, key channels].

#include <algorithm>
#include <cmath>

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

/// f32 [tokens, heads] or [tokens, heads, channels].
struct HeadRows {
  HeadRows(const TensorView& tensor)
      : data(tensor.floats()), token_stride(tensor.strides[0]), head_stride(tensor.strides[1]) {}

  PLAIT_DEVICE float* operator()(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }

  float* data;
  int64_t token_stride;
  int64_t head_stride;
};

struct DeltaOperands {
  static constexpr int kMaxParts = 8;
  static constexpr int kStripColumns = 32;

  struct Part {
    std::byte* data;
    int64_t stride;
    const int32_t* reads;
    const int32_t* writes;
  };

  HeadRows queries;
  HeadRows keys;
  HeadRows values;
  HeadRows strengths;
  HeadRows times;
  HeadRows out;
  const float* time_bias;
  const float* rates;
  const BatchedSequence* sequences;
  int heads;
  int heads_per_key;
  int heads_per_part;
  int key_dim;
  int value_dim;
  int strips;
  std::array<Part, kMaxParts> parts;
};

/// Eight neighbouring lanes share a column, and each has every eighth of up to `kChannels` key channels.
template <int kChannels>
struct DeltaRuleKernel : DeltaOperands {
  static constexpr int kSharers = 8;
  static constexpr int kThreads = kStripColumns * kSharers;
  static constexpr int kEntries = kChannels / kSharers;
  /// The tokens whose inputs are in shared memory together. Each warp fetches one of them.
  static constexpr int kChunk = kThreads / kWarp;

  using Entries = std::array<float, kEntries>;

  struct alignas(sizeof(Quad)) Token {
    std::array<float, kChannels> query;  // In the order of `place_of`, as is the key.
    std::array<float, kChannels> key;
    std::array<float, kStripColumns> value;
    float decay;
    float strength;
    int32_t slot;
  };

  /// Two chunks, so that one barrier for each is enough.
  using SharedMemory = std::array<std::array<Token, kChunk>, 2>;

  /// A lane's part of a token, on its way to shared memory.
  struct Fetched {
    std::array<float, kChannels / kWarp> query;
    std::array<float, kChannels / kWarp> key;
    float value;
    float time;
    float strength;
    int32_t slot;
  };

  /// Puts four of a lane's channels side by side, for one load.
  static PLAIT_DEVICE int place_of(int channel) {
    return channel / kWarp * kWarp + channel % kSharers * 4 + channel % kWarp / kSharers;
  }

  static PLAIT_DEVICE Entries own_entries(const std::array<float, kChannels>& all) {
    Entries own;
    PLAIT_UNROLL
    for (int first = 0; first < kEntries; first += 4) {
      const Quad quad = load_quad(&all[first * kSharers + thread_index() % kSharers * 4]);
      PLAIT_UNROLL
      for (int i = 0; i < 4; ++i) own[first + i] = float_of(quad[i]);
    }
    return own;
  }

  static PLAIT_DEVICE float column_dot(const Entries& a, const Entries& b) {
    std::array<float, 4> sums{};
    PLAIT_UNROLL
    for (int i = 0; i < kEntries; ++i) sums[i % 4] = fmaf(a[i], b[i], sums[i % 4]);
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    PLAIT_UNROLL
    for (int lanes = 1; lanes < kSharers; lanes *= 2) sum += shuffle_xor(sum, lanes);
    return sum;
  }

  /// Takes one column of the state through one token, and returns its output.
  static PLAIT_DEVICE float advance(Entries& state, const Token& token) {
    const Entries key = own_entries(token.key);
    const float change =
        token.strength * fmaf(-token.decay, column_dot(state, key), token.value[thread_index() / kSharers]);
    PLAIT_UNROLL
    for (int i = 0; i < kEntries; ++i) state[i] = fmaf(key[i], change, token.decay * state[i]);
    return column_dot(state, own_entries(token.query));
  }

  PLAIT_DEVICE Fetched fetch(int row, int head, int first_column, const Part& part) const {
    const int lane = thread_index() % kWarp;
    Fetched fetched{.value = first_column + lane < value_dim ? values(row, head)[first_column + lane] : 0,
                    .time = *times(row, head),
                    .strength = *strengths(row, head),
                    .slot = part.writes[row]};
    PLAIT_UNROLL
    for (int i = 0; i < kChannels / kWarp; ++i) {
      if (i * kWarp + lane >= key_dim) continue;
      fetched.query[i] = queries(row, head / heads_per_key)[i * kWarp + lane];
      fetched.key[i] = keys(row, head / heads_per_key)[i * kWarp + lane];
    }
    return fetched;
  }

  PLAIT_DEVICE void share(const Fetched& fetched, int head, Token& token) const {
    const int lane = thread_index() % kWarp;
    PLAIT_UNROLL
    for (int i = 0; i < kChannels / kWarp; ++i) {
      token.query[place_of(i * kWarp + lane)] = fetched.query[i];
      token.key[place_of(i * kWarp + lane)] = fetched.key[i];
    }
    token.value[lane] = fetched.value;
    if (lane > 0) return;
    const float time = fetched.time + time_bias[head];
    token.decay = expf(-rates[head] * (fmaxf(time, 0) + log1pf(expf(-fabsf(time)))));
    token.strength = 1 / (1 + expf(-fetched.strength));
    token.slot = fetched.slot;
  }

  PLAIT_DEVICE void operator()(SharedMemory& chunks) const {
    const int index = block_index() / strips / heads;
    const int head = block_index() / strips % heads;
    const int first_column = block_index() % strips * kStripColumns;
    const int column = first_column + thread_index() / kSharers;
    const int first_channel = thread_index() % kSharers;
    const int warp = thread_index() / kWarp;
    const BatchedSequence sequence = sequences[index];
    const Part part = parts[head / heads_per_part];
    const auto entries_in = [&](int32_t slot) {
      const int columns_before = head % heads_per_part * strips * kStripColumns + column;
      return reinterpret_cast<float*>(part.data + slot * part.stride) + columns_before * key_dim + first_channel;
    };
    const auto exists = [&](int entry) { return first_channel + entry * kSharers < key_dim; };

    Entries state{};
    if (sequence.length > sequence.queries) {
      const float* saved = entries_in(part.reads[index]);
      PLAIT_UNROLL
      for (int i = 0; i < kEntries; ++i) state[i] = exists(i) ? saved[i * kSharers] : 0;
    }
    const int end = sequence.first_query + sequence.queries;
    Fetched fetched{};
    if (sequence.first_query + warp < end) fetched = fetch(sequence.first_query + warp, head, first_column, part);
    for (int first = sequence.first_query, turn = 0; first < end; first += kChunk, turn ^= 1) {
      if (first + warp < end) share(fetched, head, chunks[turn][warp]);
      sync_block();
      if (first + kChunk + warp < end) fetched = fetch(first + kChunk + warp, head, first_column, part);
      PLAIT_NO_UNROLL
      for (int row = first; row < first + kChunk && row < end; ++row) {
        const Token& token = chunks[turn][row - first];
        const float result = advance(state, token);
        if (first_channel == 0 && column < value_dim) out(row, head)[column] = result;
        if (token.slot == RecurrentSlots::kNone) continue;
        float* const saved = entries_in(token.slot);
        PLAIT_UNROLL
        for (int i = 0; i < kEntries; ++i) {
          if (exists(i)) saved[i * kSharers] = state[i];
        }
      }
    }
  }
};

}  // namespace

void delta_rule(const DeltaRuleArgs& args) {
  constexpr int kUsualChannels = 128;
  constexpr int kMostChannels = 256;
  const auto heads = static_cast<int>(args.values.shape[1]);
  DeltaOperands operands{args.queries,
                         args.keys,
                         args.values,
                         args.strengths,
                         args.times,
                         args.out,
                         args.time_bias,
                         args.rates,
                         args.sequences.data(),
                         heads,
                         static_cast<int>(heads / args.keys.shape[1]),
                         static_cast<int>(args.heads_per_slot),
                         static_cast<int>(args.keys.width()),
                         static_cast<int>(args.values.width()),
                         static_cast<int>(ceil_div(args.values.width(), DeltaOperands::kStripColumns))};
  require(operands.key_dim <= kMostChannels, "on a GPU, the delta rule's keys may have at most ", kMostChannels,
          " channels, got ", operands.key_dim);
  for (size_t i = 0; i < args.slots.size(); ++i) {
    const RecurrentSlots& slots = args.slots[i];
    operands.parts.at(i) = {slots.data, slots.stride, slots.reads.data(), slots.writes.data()};
  }
  const int64_t blocks = std::ssize(args.sequences) * heads * operands.strips;
  if (operands.key_dim <= kUsualChannels) return launch(blocks, DeltaRuleKernel<kUsualChannels>{operands});
  launch(blocks, DeltaRuleKernel<kMostChannels>{operands});
}

}  // namespace plait::cuda
