// The GPU's loops for `choose_tokens`. Many blocks summarise each row, many edit it, and then one chooses its tokens.

#include "plait/backend/cuda/kernels/sampling/candidates.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/selection_policy.h"

namespace plait::cuda {
namespace {

struct SelectionRows {
  explicit SelectionRows(const SelectArgs& args)
      : logits(args.logits.floats()),
        stride(args.logits.strides[0]),
        size(static_cast<int>(args.logits.width())),
        groups(static_cast<int>(ceil_div(size, kGroupTokens))),
        selections(args.selections.data()),
        summaries(scratch<GroupSummary>(ScratchArea::second, std::ssize(args.selections) * 2 * groups)),
        memory(scratch<float>(ScratchArea::third, std::ssize(args.selections) * (3 * size + groups))) {}

  PLAIT_DEVICE float* edited_scores(int64_t row) const { return memory + row * (3 * size + groups); }
  PLAIT_DEVICE GroupSummary* summaries_of(int64_t row, bool edited) const {
    return summaries + (2 * row + (edited ? 1 : 0)) * groups;
  }

  PLAIT_DEVICE RowScores unedited(int64_t row) const { return {logits + row * stride, summaries_of(row, false), size}; }
  PLAIT_DEVICE RowScores edited(int64_t row) const { return {edited_scores(row), summaries_of(row, true), size}; }

  PLAIT_DEVICE CandidateMemory candidate_memory(int64_t row) const {
    float* const values = edited_scores(row) + size;
    return {values, reinterpret_cast<int32_t*>(values + size), reinterpret_cast<int32_t*>(values + 2 * size)};
  }

  const float* logits;
  int64_t stride;
  int size;
  int groups;
  const Selection* selections;
  GroupSummary* summaries;
  float* memory;
};

/// The group that a warp works on. It may lie beyond the row's end.
struct WarpsGroup {
  static constexpr int kBlockThreads = 128;
  static constexpr int blocks_for(int groups) { return (groups * kWarp + kBlockThreads - 1) / kBlockThreads; }

  PLAIT_DEVICE explicit WarpsGroup(const SelectionRows& rows)
      : row(block_index() / blocks_for(rows.groups)),
        index((block_index() % blocks_for(rows.groups) * kBlockThreads + thread_index()) / kWarp) {}

  PLAIT_DEVICE int token(size_t i) const { return index * kGroupTokens + i * kWarp + thread_index() % kWarp; }

  PLAIT_DEVICE LaneScores load(const RowScores& from, const uint32_t* mask) const {
    LaneScores scores;
    PLAIT_UNROLL
    for (size_t i = 0; i < scores.size(); ++i) {
      const bool allowed = token(i) < from.size && (mask == nullptr || (mask[token(i) / 32] & mask_bit(token(i))) != 0);
      scores[i] = allowed ? from[token(i)] : -kInfinity;
    }
    return scores;
  }

  PLAIT_DEVICE void summarise(const LaneScores& scores, const Selection& selection, GroupSummary* summaries) const {
    const float temperature = selection.rule == Selection::Rule::sample ? selection.temperature : 1;
    const GroupSummary summary = GroupSummary::of(scores, token(0), temperature);
    if (thread_index() % kWarp == 0) summaries[index] = summary;
  }

  int row;
  int index;
};

struct SummariseLogitsKernel {
  static constexpr int kThreads = WarpsGroup::kBlockThreads;

  PLAIT_DEVICE void operator()() const {
    const WarpsGroup group(rows);
    if (group.index >= rows.groups) return;
    group.summarise(group.load(rows.unedited(group.row), nullptr), rows.selections[group.row],
                    rows.summaries_of(group.row, false));
  }

  SelectionRows rows;
};

/// Does in advance what `choose_tokens` will ask of `edit`, for the rows that have a mask or edits.
struct EditScoresKernel {
  static constexpr int kThreads = WarpsGroup::kBlockThreads;

  PLAIT_DEVICE void operator()() const {
    const WarpsGroup group(rows);
    const Selection& selection = rows.selections[group.row];
    if (!selection.changes_scores()) return;
    RowScores source = rows.unedited(group.row);
    if (selection.candidates > 0) {
      const float top = source.best<kThreads>().score();
      source.second_shift = static_cast<float>(log(source.mass<kThreads>(top)));
      source.first_shift = top;
    }
    if (group.index >= rows.groups) return;

    LaneScores scores = group.load(source, selection.mask_in(masks, rows.size));
    const ScoreEdit* own = edits + selection.first_edit;
    for (int first = 0; first < selection.edits; first += kWarp) {
      const int i = first + thread_index() % kWarp;
      const bool matters = i < selection.edits &&
                           (own[i].kind == ScoreEdit::Kind::ban_all || own[i].token / kGroupTokens == group.index);
      for (uint32_t left = ballot(matters); left != 0; left &= left - 1)
        apply(own[first + count_bits(~left & (left - 1))], group, scores);
    }
    PLAIT_UNROLL
    for (size_t i = 0; i < scores.size(); ++i) {
      if (group.token(i) < rows.size) rows.edited_scores(group.row)[group.token(i)] = scores[i];
    }
    group.summarise(scores, selection, rows.summaries_of(group.row, true));
  }

  static PLAIT_DEVICE void apply(const ScoreEdit& edit, const WarpsGroup& group, LaneScores& scores) {
    PLAIT_UNROLL
    for (size_t i = 0; i < scores.size(); ++i) {
      if (edit.kind == ScoreEdit::Kind::ban_all) {
        scores[i] = -kInfinity;
      } else if (edit.token == group.token(i)) {
        scores[i] = edit.applied_to(scores[i]);
      }
    }
  }

  SelectionRows rows;
  const uint32_t* masks;
  const ScoreEdit* edits;
};

template <int kThreads>
struct RowLoops {
  PLAIT_DEVICE Ranked best_of(const RowScores& scores) const { return scores.best<kThreads>(); }
  PLAIT_DEVICE double sum_exp(const RowScores& scores, float peak) const { return scores.mass<kThreads>(peak); }

  PLAIT_DEVICE RowScores edit(const RowScores& logits, float first_shift, float second_shift) const {
    if (rows.selections[row].changes_scores()) return rows.edited(row);
    return {logits.scores, logits.summaries, logits.size, first_shift, second_shift};
  }

  PLAIT_DEVICE Candidates<kThreads> candidates(const RowScores& scores, int k) const {
    return {scores, k, rows.candidate_memory(row), thresholds};
  }

  /// Threads that write the same choice between two barriers write the same values, in the same order.
  PLAIT_DEVICE void write(int rank, Choice choice) const { choices[rank] = choice; }

  const SelectionRows& rows;
  int row;
  Choice* choices;
  Thresholds<kThreads>& thresholds;
};

template <int kBlockThreads>
struct ChooseTokensKernel {
  static constexpr int kThreads = kBlockThreads;
  using SharedMemory = Thresholds<kThreads>;

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const int row = block_index();
    const Selection selection = rows.selections[row];
    choose_tokens(rows.unedited(row), selection,
                  RowLoops<kThreads>{rows, row, choices + selection.first_choice, shared});
  }

  SelectionRows rows;
  Choice* choices;
};

}  // namespace

void select(const SelectArgs& args) {
  const SelectionRows rows(args);
  const int64_t count = std::ssize(args.selections);
  const int64_t blocks = count * WarpsGroup::blocks_for(rows.groups);
  launch(blocks, SummariseLogitsKernel{rows});
  if (!args.edits.empty() || !args.masks.empty())
    launch(blocks, EditScoresKernel{rows, args.masks.data(), args.edits.data()});
  if (rows.size <= 2048) return launch(count, ChooseTokensKernel<64>{rows, args.choices.data()});
  launch(count, ChooseTokensKernel<512>{rows, args.choices.data()});
}

}  // namespace plait::cuda
