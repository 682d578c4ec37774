#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace plait {

/// The share of recent guesses that were right. With few of those to go by, it stays near a prior.
class HitRate {
 public:
  double estimate(double prior) const { return (hits_ + kPriorTrials * prior) / (trials_ + kPriorTrials); }

  void add(bool hit) {
    fade(kKeptPerTrial);
    hits_ += hit ? 1 : 0;
    trials_ += 1;
  }

  /// Old evidence counts for less and less, so a proposer that did badly gets another try.
  void fade(double kept) {
    hits_ *= kept;
    trials_ *= kept;
  }

 private:
  static constexpr double kPriorTrials = 1.5;
  static constexpr double kKeptPerTrial = 0.92;

  double hits_ = 0;
  double trials_ = 0;
};

enum class GuessSource : uint8_t { grammar, lookup, draft };

/// One sequence's guesses for the next step, and how its earlier ones fared.
class Guesses {
 public:
  struct Guess {
    int32_t token;
    double confidence;  // Its proposer's.
    double chance;      // That it is right, and so are those before it.
  };

  std::span<const Guess> list() const { return list_; }
  GuessSource source() const { return source_; }
  void reserve(int64_t count) { list_.reserve(count); }

  /// Drops any guesses. Those that follow come from `source`.
  void restart(GuessSource source) {
    list_.clear();
    source_ = source;
    to_verify = 0;
  }

  /// `confidence` is the proposer's own chance for the token, which is corrected by how such guesses have fared.
  void add(int32_t token, double confidence) {
    const double own = source_ == GuessSource::grammar ? 1 : rate_at(confidence).estimate(confidence);
    list_.push_back({token, confidence, (list_.empty() ? 1 : list_.back().chance) * own});
  }

  /// The chance of a draft's next token, before it has been computed.
  double draft_chance() const { return drafted_.estimate(kUsualDraftChance); }

  /// Scores the guesses against the sequence as it has turned out, whether or not a step verified them, and drops them.
  void settle(std::span<const int32_t> tokens) {
    for (size_t i = 0; i < list_.size() && first_ + i < tokens.size(); ++i) {
      const bool hit = list_[i].token == tokens[first_ + i];
      rate_at(list_[i].confidence).add(hit);
      if (source_ == GuessSource::draft) drafted_.add(hit);
      if (!hit) break;
    }
    drafted_.fade(kKeptPerStep);
    restart(source_);
    first_ = tokens.size();
  }

  int64_t to_verify = 0;  // How many of them are worth a place in the step.

 private:
  static constexpr int kGrades = 5;
  static constexpr double kUsualDraftChance = 0.65;
  static constexpr double kKeptPerStep = 0.992;

  HitRate& rate_at(double confidence) {
    return rates_[static_cast<size_t>(source_)][std::min(static_cast<int>(confidence * kGrades), kGrades - 1)];
  }

  std::vector<Guess> list_;
  size_t first_ = 0;  // The index in the sequence of the first guess.
  GuessSource source_ = GuessSource::grammar;
  std::array<std::array<HitRate, kGrades>, 3> rates_;  // By source and confidence.
  HitRate drafted_;
};

}  // namespace plait
