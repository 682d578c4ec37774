// The GPU's loops for `choose_tokens`. A block has one row.

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/sampling/candidates.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/selection_policy.h"

namespace plait::cuda {
namespace {

template <int kThreads>
struct RowLoops {
  using Threads = ThreadBlock<kThreads>;

  PLAIT_DEVICE Ranked best_of(const float* scores) const {
    return next_best<kThreads>(size, {}, [&](int64_t token) { return Ranked::of(scores[token], token); });
  }

  PLAIT_DEVICE double sum_exp(const float* scores, float peak) const {
    return Threads::template sum<double>(size, [&](int64_t token) { return expf(scores[token] - peak); });
  }

  /// Each thread applies the edits of its own tokens, in order.
  PLAIT_DEVICE const float* edit(const float* logits, float first_shift, float second_shift) const {
    float* scores = memory + 2 * size;
    const auto allowed = [&](int64_t token) { return mask == nullptr || (mask[token / 32] & mask_bit(token)) != 0; };
    Threads::each(
        size, [&](int64_t token) { return allowed(token) ? logits[token] - first_shift - second_shift : -kInfinity; },
        [&](int64_t token, float score) { scores[token] = score; });
    for (int i = 0; i < edit_count; ++i) {
      const ScoreEdit edit = edits[i];
      if (edit.kind == ScoreEdit::Kind::ban_all) {
        for (int64_t token = thread_index(); token < size; token += kThreads) scores[token] = -kInfinity;
      } else if (edit.token % kThreads == thread_index()) {
        scores[edit.token] = edit.applied_to(scores[edit.token]);
      }
    }
    sync_block();
    return scores;
  }

  PLAIT_DEVICE Candidates<kThreads> candidates(const float* scores, int k) const {
    return {scores, size, k, memory, reinterpret_cast<int32_t*>(memory + size), shared};
  }

  PLAIT_DEVICE void write(int rank, Choice choice) const {
    if (thread_index() == 0) choices[rank] = choice;
  }

  int64_t size;
  const uint32_t* mask;  // Null if there is none.
  const ScoreEdit* edits;
  int edit_count;
  Choice* choices;
  float* memory;  // Three rows: the candidates' values and tokens, and the edited scores.
  typename Candidates<kThreads>::Peaks& shared;
};

template <int kBlockThreads>
struct SelectKernel {
  static constexpr int kThreads = kBlockThreads;
  using SharedMemory = typename Candidates<kThreads>::Peaks;

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const Selection& selection = selections[block_index()];
    choose_tokens(
        &logits(block_index()).as<float>(), selection,
        RowLoops<kThreads>{size, selection.mask_in(masks, size), edits + selection.first_edit, selection.edits,
                           choices + selection.first_choice, memory + 3 * size * block_index(), shared});
  }

  View logits;
  int64_t size;
  const Selection* selections;
  const uint32_t* masks;
  const ScoreEdit* edits;
  Choice* choices;
  float* memory;
};

template <int kThreads>
void launch_select(const SelectArgs& args) {
  const int64_t rows = std::ssize(args.selections);
  const int64_t size = args.logits.width();
  launch(rows, SelectKernel<kThreads>{args.logits, size, args.selections.data(), args.masks.data(), args.edits.data(),
                                      args.choices.data(), scratch<float>(ScratchArea::third, 3 * rows * size)});
}

}  // namespace

void select(const SelectArgs& args) {
  args.logits.width() <= 2048 ? launch_select<64>(args) : launch_select<1024>(args);
}

}  // namespace plait::cuda
