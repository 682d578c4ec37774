#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/kernel_test.h"

namespace plait::test {
namespace {

using Kind = ScoreEdit::Kind;
using Rule = Selection::Rule;

/// Each token's probability under sampling, found by sorting.
std::vector<double> distribution(const std::vector<float>& logits, const Selection& selection) {
  std::vector<size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return logits[a] > logits[b]; });
  const size_t k = selection.top_k == 0 ? order.size() : std::min<size_t>(selection.top_k, order.size());
  std::vector<double> p(logits.size());
  for (const size_t token : order) {
    if (logits[token] < logits[order[k - 1]]) break;
    p[token] = std::exp((double{logits[token]} - logits[order[0]]) / selection.temperature);
  }
  const double goal = selection.top_p * std::accumulate(p.begin(), p.end(), 0.0);
  double kept = 0;
  for (const size_t token : order) {
    if ((selection.top_p < 1 && kept > 0 && kept >= goal) || p[token] < selection.min_p) p[token] = 0;
    kept += p[token];
  }
  for (double& each : p) each /= kept;
  return p;
}

class SelectTest : public KernelTest {
 protected:
  static std::vector<Choice> select_all(std::vector<float> logits, Selection selection,
                                        const std::vector<ScoreEdit>& edits = {}) {
    selection.edits = static_cast<int32_t>(edits.size());
    std::vector<Choice> choices(selection.choices());
    backend().select(
        {TensorView::contiguous(logits.data(), DType::f32, {1, std::ssize(logits)}), {&selection, 1}, edits, choices});
    return choices;
  }

  static Choice select(const std::vector<float>& logits, Selection selection,
                       const std::vector<ScoreEdit>& edits = {}) {
    return select_all(logits, selection, edits).front();
  }

  /// Draws each token whose probability is at least `least`, and at both ends.
  static void check_draws(const std::vector<float>& logits, Selection selection, double least) {
    const std::vector<double> p = distribution(logits, selection);
    double before = 0;
    for (int64_t token = 0; token < std::ssize(p); before += p[token++]) {
      if (p[token] < least) continue;
      selection.draw = before + p[token] / 2;
      const Choice choice = select(logits, selection);
      ASSERT_EQ(choice.token, token);
      ASSERT_NEAR(choice.log_prob, std::log(p[token]), 1e-5);
    }
    for (const double extreme : {0.0, 1 - 0x1p-53}) {
      selection.draw = extreme;
      ASSERT_GT(p[select(logits, selection).token], 0);
    }
  }
};

TEST_P(SelectTest, GreedyTakesTheFirstBestAndReportsItsProbability) {
  for (const int64_t size : {1, 3, 15, 16, 17, 1025, 50'257}) {
    std::vector<float> logits = gaussian(1, size, 4).data;
    logits.back() = std::ranges::max(logits);
    const auto best = std::ranges::max_element(logits) - logits.begin();
    const std::vector<double> p = distribution(logits, {});
    EXPECT_EQ(select(logits, {}).token, best);
    EXPECT_NEAR(select(logits, {}).log_prob, std::log(p[best]), 1e-6);
    EXPECT_NEAR(select(logits, {.rule = Rule::given}).log_prob, std::log(p[0]), 4e-6);
  }
}

TEST_P(SelectTest, SamplingInvertsTheFilteredDistribution) {
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[uniform(0, std::ssize(choices) - 1)];
  };
  for (int trial = 0; trial < 150; ++trial) {
    std::vector<float> logits = gaussian(1, pick({1, 7, 33, 257, 2000}), 3).data;
    if (trial % 3 == 0) {
      for (float& logit : logits) logit = std::round(logit);  // Ties.
    }
    Selection selection{.rule = Rule::sample,
                        .renormalise = true,
                        .temperature = pick({0.3F, 1.0F, 2.5F}),
                        .top_k = pick({0, 1, 5, 50, 5000}),
                        .top_p = pick({0.0F, 0.31F, 0.93F, 1.0F, 1.0F}),
                        .min_p = pick({0.0F, 0.0F, 0.07F, 1.0F})};
    ASSERT_NO_FATAL_FAILURE(check_draws(logits, selection, 0.004)) << "trial " << trial;
  }
}

TEST_P(SelectTest, SamplesFromALargeVocabulary) {
  const std::vector<float> logits = gaussian(1, 33'001, 3).data;
  for (Selection selection : {Selection{.temperature = 0.9F}, Selection{.top_k = 50, .top_p = 0.9F},
                              Selection{.top_k = 700}, Selection{.top_p = 0.95F}, Selection{.min_p = 0.01F}}) {
    selection.rule = Rule::sample;
    selection.renormalise = true;
    check_draws(logits, selection, 0.02);
  }
}

TEST_P(SelectTest, AppliesEditsInOrder) {
  const std::vector<float> logits{-1, 4, 3, -2};
  EXPECT_EQ(select(logits, {}, {{1, Kind::penalise, 2}}).token, 2);
  EXPECT_EQ(select(logits, {}, {{1, Kind::add, 3}, {1, Kind::penalise, 2}}).token, 1);
  EXPECT_EQ(select({-1, -1.5F}, {}, {{0, Kind::penalise, 2}}).token, 1);
  EXPECT_EQ(select(logits, {}, {{1, Kind::add, -INFINITY}, {1, Kind::add, INFINITY}}).token, 2);
  EXPECT_EQ(select(logits, {.rule = Rule::sample}, {{3, Kind::add, INFINITY}}).token, 3);

  const std::vector<ScoreEdit> forced{{0, Kind::ban_all, 0}, {3, Kind::set, 0}};
  EXPECT_NEAR(select(logits, {}, forced).log_prob, std::log(distribution(logits, {})[3]), 1e-6);
  EXPECT_EQ(select(logits, {.renormalise = true}, forced).log_prob, 0);
  EXPECT_EQ(select(logits, {.rule = Rule::sample, .top_k = 3}, forced).token, 3);
}

TEST_P(SelectTest, EachRowOfABatchHasItsOwnRulesAndEdits) {
  constexpr int32_t kSize = 700;
  constexpr int32_t kEdits = 300;
  Matrix logits = gaussian(3, kSize);
  std::vector<float> edited(&logits(1, 0), &logits(2, 0));
  std::vector<ScoreEdit> edits;
  for (int32_t i = 0; i < kEdits; ++i) {
    const auto token = static_cast<int32_t>(uniform(0, 99) * 7);
    edits.push_back({token, i % 2 == 0 ? Kind::add : Kind::penalise, 1.5F});
    edited[token] = i % 2 == 0 ? edited[token] + 1.5F : edited[token] * (edited[token] < 0 ? 1.5F : 1 / 1.5F);
  }
  const std::vector<Selection> selections{
      {}, {.edits = kEdits, .renormalise = true, .first_choice = 1}, {.first_choice = 2, .candidates = 1}};
  std::vector<Choice> choices(selections.size());
  backend().select({logits.view(), selections, edits, choices});
  for (int64_t row = 0; row < logits.rows; ++row) {
    const std::vector<double> p =
        distribution(row == 1 ? edited : std::vector(&logits(row, 0), &logits(row, 0) + kSize), {});
    EXPECT_EQ(choices[row].token, std::ranges::max_element(p) - p.begin());
    EXPECT_NEAR(choices[row].log_prob, std::log(std::ranges::max(p)), 4e-6);
  }
}

TEST_P(SelectTest, AMaskLeavesItsOwnTokensAndAlternativesIgnoreIt) {
  for (const int64_t size : {5, 31, 32, 33, 100, 2049}) {
    std::vector<float> logits = gaussian(1, size, 3).data;
    const std::vector<double> p = distribution(logits, {});
    std::vector<int32_t> by_score(size);
    std::iota(by_score.begin(), by_score.end(), 0);
    std::ranges::sort(by_score, std::greater(), [&](int32_t token) { return logits[token]; });

    std::vector<uint32_t> masks(2 * mask_words(size));  // The first is another row's.
    std::vector<int32_t> allowed;
    for (const int32_t token : std::span(by_score).subspan(1)) {
      if (allowed.size() >= 3 && token != size - 1 && uniform(0, 2) > 0) continue;
      allowed.push_back(token);
      masks[mask_words(size) + token / 32] |= 1U << (token % 32);
    }
    // As many candidates as tokens, so that all that are allowed come back.
    const Selection selection{
        .mask = 1, .candidates = static_cast<int32_t>(std::min<int64_t>(size, 100)), .alternatives = 4};
    std::vector<Choice> choices(selection.choices());
    backend().select(
        {TensorView::contiguous(logits.data(), DType::f32, {1, size}), {&selection, 1}, {}, choices, masks});
    for (int rank = 0; rank < selection.candidates; ++rank) {
      ASSERT_EQ(choices[rank].token, rank < std::ssize(allowed) ? allowed[rank] : +Choice::kAllBanned) << size;
    }
    for (int rank = 0; rank < selection.alternatives; ++rank) {
      EXPECT_EQ(choices[selection.candidates + rank].token, by_score[rank]);
      EXPECT_NEAR(choices[selection.candidates + rank].log_prob, std::log(p[by_score[rank]]), 4e-6);
    }
  }
}

TEST_P(SelectTest, ReportsScoresThatAllowNoChoice) {
  EXPECT_EQ(select({1, NAN, 2}, {}).token, Choice::kNotFinite);
  EXPECT_EQ(select({1, INFINITY, 2}, {}).token, Choice::kNotFinite);
  EXPECT_EQ(select({1, 2}, {}, {{0, Kind::ban_all, 0}}).token, Choice::kAllBanned);
}

TEST_P(SelectTest, ABeamGetsItsBestCandidatesInOrder) {
  for (const int64_t size : {2, 9, 17, 300, 32'128}) {
    std::vector<float> logits = gaussian(1, size, 3).data;
    for (float& logit : logits) logit = std::round(logit * 8) / 8;  // Makes ties.
    std::vector<double> scores = distribution(logits, {});
    for (double& score : scores) score = std::log(score);
    scores[1] *= 0.01F;
    std::vector<int32_t> order(size - 1);
    std::iota(order.begin(), order.end(), 1);
    std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return scores[a] > scores[b]; });

    const auto choices = select_all(logits, {.candidates = 8}, {{0, Kind::add, -INFINITY}, {1, Kind::penalise, 0.01F}});
    for (size_t rank = 0; rank < choices.size(); ++rank) {
      ASSERT_EQ(choices[rank].token, rank < order.size() ? order[rank] : Choice::kAllBanned) << size;
      if (rank < order.size()) {
        EXPECT_NEAR(choices[rank].log_prob, scores[order[rank]], 2e-6);
      }
    }
  }
}

TEST_P(SelectTest, FiltersSpareABeamsFewest) {
  for (const Selection& filter : {Selection{.top_k = 1}, Selection{.top_p = 0.01F}, Selection{.min_p = 1}}) {
    Selection selection = filter;
    selection.rule = Rule::sample;
    selection.candidates = 3;
    selection.min_kept = 2;
    const auto choices = select_all({1, 4, 2, 3}, selection);
    EXPECT_EQ(choices[0].token * choices[1].token, 1 * 3);
    EXPECT_EQ(choices[2].token, Choice::kAllBanned);
  }
}

PLAIT_ON_EVERY_PATH(SelectTest);

}  // namespace
}  // namespace plait::test
