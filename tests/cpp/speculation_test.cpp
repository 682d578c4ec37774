// How many guesses a step takes, on made-up timings.

#include <gtest/gtest.h>

#include <random>

#include "plait/generate/engine/speculation/guess_plan.h"

namespace plait::test {
namespace {

/// Four rows cost as much as one, and each further row a quarter more.
double step_seconds(int64_t rows) { return std::max(1.0, static_cast<double>(rows) / 4); }

StepCosts costs_after_many_steps(int64_t sequences) {
  std::mt19937 random(1);
  std::uniform_real_distribution noise(0.95, 1.05);
  StepCosts costs;
  for (int step = 0; step < 5000; ++step) {
    const int64_t rows = sequences + static_cast<int64_t>(random() % 9);
    const double slowing = 1 + step / 1000.0;
    const double interrupted = step % 97 == 0 ? 20 : 1;
    costs.record(sequences, rows, step_seconds(rows) * noise(random) * slowing * interrupted);
  }
  return costs;
}

TEST(StepCosts, FindsTheCurveThroughNoiseDriftAndInterruptions) {
  const StepCosts costs = costs_after_many_steps(1);
  double time = 1;
  for (int64_t rows = 2; rows <= 9; ++rows) {
    time *= costs.growth(rows);
    EXPECT_NEAR(time / step_seconds(rows), 1, 0.1) << rows;
  }
}

/// A plan for some sequences that each have eight guesses of one confidence.
struct Planned {
  Planned(int32_t sequences, double confidence) : costs(costs_after_many_steps(sequences)) {
    job.branches.resize(sequences);
    plan.start(sequences);
    for (int32_t index = 0; index < sequences; ++index) {
      plan.add({.job = &job, .index = index, .most = 8});
      job.branches[index].guesses.restart(GuessSource::lookup);
      for (int i = 0; i < 8; ++i) job.branches[index].guesses.add(i, confidence);
    }
  }

  int64_t chosen() {
    plan.choose();
    int64_t total = 0;
    for (const Branch& branch : job.branches) total += branch.guesses.to_verify;
    return total;
  }

  StepCosts costs;
  Job job;
  GuessPlan plan{costs};
};

TEST(GuessPlan, FillsTheRowsThatAreFreeAndNoMore) {
  EXPECT_EQ(Planned(1, 0.7).chosen(), 3);
  EXPECT_EQ(Planned(2, 0.6).chosen(), 2);
  EXPECT_EQ(Planned(16, 0.6).chosen(), 0);
}

TEST(GuessPlan, StopsDraftingWhatKeepsMissingAndLaterTriesAgain) {
  Planned one(1, 0);
  Guesses& guesses = one.job.branches[0].guesses;
  const std::array drafting{one.plan.proposals().data()};
  guesses.settle({});
  EXPECT_FALSE(one.plan.is_worth_drafting(drafting, 1)) << "a draft that is as slow as the target";

  TokenIds tokens;
  std::vector<int> drafted_at;
  for (int step = 0; step < 1000; ++step) {
    guesses.restart(GuessSource::draft);
    if (one.plan.is_worth_drafting(drafting, 0.15)) {
      guesses.add(1, 0.5);
      drafted_at.push_back(step);
    }
    tokens.push_back(2);
    guesses.settle(tokens);
  }
  EXPECT_EQ(drafted_at.front(), 0);
  EXPECT_GT(drafted_at.back(), 900);
  EXPECT_LT(drafted_at.size(), 150);
}

}  // namespace
}  // namespace plait::test
