#pragma once

// How tokens are chosen from one row of logits, on every device: one token for greedy search, sampling or scoring, or
// several candidates for a beam. A device supplies only the loops over the row.

#include <bit>
#include <cmath>
#include <concepts>
#include <limits>

#include "plait/backend/host_and_device.h"
#include "plait/backend/operands.h"
#include "plait/core/random.h"

namespace plait {

/// Sorting items by log-probability plus this noise draws them without replacement. `draw` is a random fraction.
PLAIT_HOST_AND_DEVICE float gumbel_noise(double draw, int32_t item) {
  const double above_zero = random_fraction(std::bit_cast<uint64_t>(draw), 0, item) + 0x1p-60;
  return static_cast<float>(-std::log(-std::log(above_zero)));
}

/// A device's loops over one row of scores. On a GPU, all threads of a block make every call together.
template <class Loops, class Scores>
concept SelectionLoops = requires(const Loops& loops, const Scores& scores, float shift, int k, Choice choice) {
  { scores[k] } -> std::convertible_to<float>;
  // The highest score, and the lowest token that has it.
  { loops.best_of(scores).score() } -> std::same_as<float>;
  { loops.best_of(scores).item() } -> std::same_as<int32_t>;
  // Σ exp(score - shift). NaN if any score is NaN or +inf.
  { loops.sum_exp(scores, shift) } -> std::same_as<double>;
  // The scores, less each shift in turn, and then with the row's mask and edits applied.
  { loops.edit(scores, shift, shift) } -> std::same_as<Scores>;
  // At least the k best tokens and their ties, or with k = 0, all that are not banned.
  loops.candidates(scores, k);
  // Sets the row's kth choice.
  loops.write(k, choice);
};

template <class Scores, SelectionLoops<Scores> Loops>
PLAIT_HOST_AND_DEVICE void choose_tokens(const Scores& logits, const Selection& selection, const Loops& loops) {
  const auto top = loops.best_of(logits);
  const double log_mass = std::log(loops.sum_exp(logits, top.score()));
  const bool finite = std::fabs(log_mass) < std::numeric_limits<double>::infinity();
  for (int rank = 0; rank < selection.choices(); ++rank)
    loops.write(rank, {finite ? +Choice::kAllBanned : +Choice::kNotFinite, 0});
  if (!finite) return;

  const auto with_model_probability = [&](int32_t token) {
    return Choice{token, static_cast<float>(logits[token] - top.score() - log_mass)};
  };
  if (selection.alternatives > 0) {
    loops.candidates(logits, selection.alternatives).visit_best(selection.alternatives, [&](int rank, int32_t token) {
      loops.write(selection.chosen() + rank, with_model_probability(token));
    });
  }
  if (selection.rule == Selection::Rule::given) return loops.write(0, with_model_probability(selection.given_token));

  // A beam's edits apply to log-probabilities, and any other's to logits.
  const bool for_beam = selection.candidates > 0;
  const Scores scores = for_beam                     ? loops.edit(logits, top.score(), static_cast<float>(log_mass))
                        : selection.changes_scores() ? loops.edit(logits, 0, 0)
                                                     : logits;
  const auto peak = for_beam || selection.changes_scores() ? loops.best_of(scores) : top;
  if (peak.score() == -std::numeric_limits<float>::infinity()) return;

  const bool sampling = selection.rule == Selection::Rule::sample;
  const auto report = [&](Choice choice) {
    loops.write(0, selection.renormalise ? choice : with_model_probability(choice.token));
  };
  // The logarithm of the sum that renormalising divides by, where the best token has weight 1.
  float log_total = 0;
  if (selection.renormalise && !sampling) log_total = static_cast<float>(std::log(loops.sum_exp(scores, peak.score())));
  if (!for_beam && !sampling) return report({peak.item(), -log_total});

  auto candidates = loops.candidates(scores, sampling ? selection.kept_by_top_k() : selection.candidates);
  if (sampling) candidates.weigh_and_filter(peak.score(), selection);
  if (!for_beam) return report(candidates.draw(selection.draw));

  if (selection.renormalise && sampling) log_total = static_cast<float>(std::log(candidates.mass()));
  const float temperature = sampling ? selection.temperature : 1;
  const float shift = selection.renormalise ? peak.score() / temperature + log_total : 0;
  const auto processed = [&](int32_t token) { return scores[token] / temperature - shift; };
  if (sampling)
    candidates.revalue([&](int32_t token, float) { return processed(token) + gumbel_noise(selection.draw, token); });
  candidates.visit_best(selection.candidates,
                        [&](int rank, int32_t token) { loops.write(rank, {token, processed(token)}); });
}

}  // namespace plait
