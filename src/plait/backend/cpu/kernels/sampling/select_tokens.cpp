// The CPU's loops for `choose_tokens`. A thread has one row.

#include <algorithm>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/sampling/candidates.h"
#include "plait/backend/selection_policy.h"
#include "plait/core/buffer.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

thread_local Buffer scratch;

/// Sampling needs only the highest score, so its token is looked for on demand.
struct Peak {
  float score() const { return highest_score; }

  int32_t item() const {
    int32_t first = -1;
    for_each_at_least(scores, highest_score, [&](int64_t token) {
      if (first < 0) first = static_cast<int32_t>(token);
    });
    return first;
  }

  Scores scores;
  float highest_score;
};

struct RowLoops {
  Scores row(const float* scores) const { return {scores, static_cast<size_t>(size)}; }

  Peak best_of(const float* scores) const { return {row(scores), highest(row(scores))}; }

  double sum_exp(const float* scores, float peak) const { return PLAIT_ISA::sum_exp(row(scores), peak); }

  /// A vector's bits lie within one word of the mask.
  Floats masked(Floats scores, int64_t first_token) const {
    if (mask == nullptr) return scores;
    Ints lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = 1 << lane;
    const auto bits = static_cast<int32_t>(mask[first_token / 32] >> (first_token % 32));
    return (lanes & bits) != 0 ? scores : splat(-kInfinity);
  }

  const float* edit(const float* logits, float first_shift, float second_shift) const {
    float* scores = memory + 2 * size;
    for_vectors(row(logits), [&](int64_t i, Floats x) {
      store_some(scores + i, size - i, masked(x - first_shift - second_shift, i));
    });
    for (const ScoreEdit& edit : edits) {
      if (edit.kind == ScoreEdit::Kind::ban_all) {
        std::fill_n(scores, size, -kInfinity);
      } else {
        scores[edit.token] = edit.applied_to(scores[edit.token]);
      }
    }
    return scores;
  }

  Candidates candidates(const float* scores, int k) const {
    return {row(scores), k, memory, reinterpret_cast<int32_t*>(memory + size)};
  }

  void write(int rank, Choice choice) const { choices[rank] = choice; }

  int64_t size;
  const uint32_t* mask;  // Null if there is none.
  std::span<const ScoreEdit> edits;
  Choice* choices;
  float* memory;  // Three rows: the candidates' values and tokens, and the edited scores.
};

}  // namespace

void select(const SelectArgs& args) {
  const int64_t size = args.logits.width();
  parallel_for(std::ssize(args.selections), [&](int64_t row) {
    const Selection& selection = args.selections[row];
    const float* logits = args.logits.floats(row);
    choose_tokens(logits, selection,
                  RowLoops{.size = size,
                           .mask = selection.mask_in(args.masks.data(), size),
                           .edits = args.edits.subspan(selection.first_edit, selection.edits),
                           .choices = &args.choices[selection.first_choice],
                           .memory = ensure_capacity<float>(scratch, 3 * size)});
  });
}

}  // namespace plait::cpu::PLAIT_ISA
