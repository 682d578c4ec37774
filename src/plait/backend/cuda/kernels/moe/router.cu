// Choosing each token's experts, and their weights. A block takes a token. Each thread finds its expert's place by
// counting those that rank higher, so the time does not grow with the number that are chosen.

#include <cmath>

#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/sampling/ranking.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

struct RouterKernel {
  static constexpr int kThreads = 256;
  static constexpr int kMaxExperts = 2048;
  using Threads = ThreadBlock<kThreads>;

  struct SharedMemory {
    std::array<uint64_t, kMaxExperts> ranks;  // The keys of `Ranked`, as are the next.
    std::array<uint64_t, kMaxExperts> group_ranks;
    std::array<float, kMaxExperts> leaders;
  };

  static PLAIT_DEVICE int count_above(uint64_t key, const uint64_t* keys, int count) {
    int above = 0;
    PLAIT_UNROLL_SOME
    for (int i = 0; i < count; ++i) above += keys[i] > key ? 1 : 0;
    return above;
  }

  /// Takes the experts of all but the best groups out of the running.
  PLAIT_DEVICE void drop_worse_groups(SharedMemory& shared) const {
    const auto groups = static_cast<int>(rules.groups);
    const int size = experts / groups;
    for (int expert = thread_index(); expert < experts; expert += kThreads) {
      const int first = expert / size * size;
      const uint64_t key = shared.ranks[expert];
      shared.leaders[first + count_above(key, &shared.ranks[first], size)] = Ranked{key}.score();
    }
    sync_block();
    for (int group = thread_index(); group < groups; group += kThreads) {
      float total = 0;
      for (int i = 0; i < rules.group_leaders; ++i) total += shared.leaders[group * size + i];
      shared.group_ranks[group] = Ranked::of(total, group).key;
    }
    sync_block();
    for (int expert = thread_index(); expert < experts; expert += kThreads) {
      if (count_above(shared.group_ranks[expert / size], shared.group_ranks.data(), groups) >= rules.kept_groups)
        shared.ranks[expert] = Ranked::of(-kInfinity, expert).key;
    }
    sync_block();
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const int64_t token = block_index();
    const float* scores = &logits(token).as<float>();
    const auto logistic = [&](int64_t expert) { return 1 / (1 + expf(-scores[expert])); };
    for (int expert = thread_index(); expert < experts; expert += kThreads) {
      const float bias = rules.rank_bias != nullptr ? rules.rank_bias[expert] : 0;
      shared.ranks[expert] = Ranked::of((rules.sigmoid ? logistic(expert) : scores[expert]) + bias, expert).key;
    }
    const float peak = Threads::highest(experts, -kInfinity, [&](int64_t expert) { return scores[expert]; });
    if (rules.kept_groups < rules.groups) drop_worse_groups(shared);

    std::array<float, kMaxExperts>& unscaled = shared.leaders;
    float own_mass = 0;
    for (int expert = thread_index(); expert < experts; expert += kThreads) {
      const int place = count_above(shared.ranks[expert], shared.ranks.data(), experts);
      const float weight = rules.sigmoid ? logistic(expert) : expf(scores[expert] - peak);
      if (place < chosen || !renormalise) own_mass += weight;
      if (place >= chosen) continue;
      expert_ids(token, place).set_index(kept.begin <= expert && expert < kept.end ? expert - kept.begin : -1);
      unscaled[place] = rules.expert_scales != nullptr ? weight * rules.expert_scales[expert] : weight;
    }
    const float sum = block_reduce<kThreads>(own_mass, Plus());
    const float mass = renormalise ? sum + rules.epsilon : rules.sigmoid ? 1 : sum;
    for (int k = thread_index(); k < chosen; k += kThreads) weights(token, k).set(unscaled[k] / mass);
  }

  View logits;
  View expert_ids;
  View weights;
  RouteRules rules;
  Interval kept;
  int experts;
  int chosen;
  bool renormalise;
};

}  // namespace

void route_by_rules(const RouteArgs& args, const RouteRules& rules) {
  const int64_t experts = args.logits.width();
  require(experts <= RouterKernel::kMaxExperts, "a router on a GPU has at most ", RouterKernel::kMaxExperts,
          " experts, got ", experts);
  launch(args.logits.shape[0],
         RouterKernel{args.logits, args.expert_ids, args.weights, rules, args.kept.value_or(Interval{0, experts}),
                      static_cast<int>(experts), static_cast<int>(args.expert_ids.width()), args.renormalise});
}

}  // namespace plait::cuda
