#include "plait/generate/engine/speculation/guess_plan.h"

#include <algorithm>
#include <cmath>

namespace plait {

void GuessPlan::start(int64_t rows) {
  plain_rows_ = rows;
  spent_ = 0;
  proposals_.clear();
}

void GuessPlan::list_candidates() {
  candidates_.clear();
  fixed_rows_ = plain_rows_;
  for (Proposal& proposal : proposals_) {
    for (const Guesses::Guess& guess : proposal.guesses().list()) {
      if (proposal.is_fixed) {
        ++fixed_rows_;
      } else {
        candidates_.push_back({guess.chance, &proposal});
      }
    }
  }
}

/// A guess is never likelier than the one before it, so the likeliest candidates are the first few of each sequence.
GuessPlan::Outlook GuessPlan::best_outlook(double spent) {
  std::ranges::sort(candidates_, std::greater(), &Candidate::chance);
  auto tokens = static_cast<double>(fixed_rows_);
  double time = 1;
  Outlook best{tokens / (time + spent), 0};
  for (int64_t count = 1; count <= std::min(std::ssize(candidates_), StepCosts::kMostRows - fixed_rows_); ++count) {
    tokens += candidates_[count - 1].chance;
    time *= costs_.growth(fixed_rows_ + count);
    if (const double rate = tokens / (time + spent); rate > best.tokens_per_step) best = {rate, count};
  }
  return best;
}

bool GuessPlan::is_worth_drafting(std::span<Proposal* const> drafting, double cost) {
  // Matmul takes rows in tiles, so several further guesses may pay where one does not.
  constexpr int kLookAhead = 3;
  list_candidates();
  const double without = best_outlook(spent_).tokens_per_step;
  const auto has_drafted = [](const Proposal* each) { return each->guesses().source() == GuessSource::draft; };
  // A draft's first guess replaces those from elsewhere.
  std::erase_if(candidates_, [&](const Candidate& each) {
    return !has_drafted(each.owner) && std::ranges::binary_search(drafting, each.owner);
  });
  for (int further = 1; further <= kLookAhead; ++further) {
    for (Proposal* proposal : drafting) {
      const Guesses& guesses = proposal->guesses();
      const auto made = has_drafted(proposal) ? guesses.list() : guesses.list().first(0);
      if (proposal->is_fixed || std::ssize(made) + further > proposal->most) continue;
      const double so_far = made.empty() ? 1 : made.back().chance;
      candidates_.push_back({so_far * std::pow(guesses.draft_chance(), further), proposal});
    }
    if (best_outlook(spent_ + further * cost).tokens_per_step > without) return true;
  }
  return false;
}

void GuessPlan::choose() {
  list_candidates();
  for (const Proposal& proposal : proposals_)
    proposal.guesses().to_verify = proposal.is_fixed ? std::ssize(proposal.guesses().list()) : 0;
  const int64_t count = best_outlook(spent_).guesses;
  for (const Candidate& candidate : std::span(candidates_).first(count)) ++candidate.owner->guesses().to_verify;
}

}  // namespace plait
