#include "plait/comm/algorithms/patterns.h"

namespace plait::comm {
namespace {

/// One rank's teams in the grid of hosts and seats. At the outer level a member answers for the slices of a whole line
/// of the grid; at the inner level, for its own.
class Grid {
 public:
  Grid(const Topology& topology, int rank, Part part) : topology_(topology), rank_(rank), part_(part) {}

  Team host_as_outer() const {
    return team(host(rank_), [&](int member) { return seatmates(member); });
  }
  Team seat_as_outer() const {
    return team(seatmates(rank_), [&](int member) { return host(member); });
  }
  Team host_as_inner() const {
    return team(host(rank_), [](int member) { return Ranks{member}; });
  }
  Team seat_as_inner() const {
    return team(seatmates(rank_), [](int member) { return Ranks{member}; });
  }

 private:
  Ranks host(int rank) const { return topology_.hosts()[topology_.host_of(rank)]; }

  Ranks seatmates(int rank) const {
    Ranks ranks;
    for (const Ranks& host : topology_.hosts()) ranks.push_back(host[topology_.seat_of(rank)]);
    return ranks;
  }

  Team team(const Ranks& ranks, FunctionRef<Ranks(int)> answers_for) const {
    Team team{.ranks = ranks};
    for (const int member : ranks) {
      if (member == rank_) team.self = static_cast<int>(team.shares.size());
      Slices& share = team.shares.emplace_back();
      for (const int owner : answers_for(member)) share.push_back({owner, part_});
    }
    return team;
  }

  const Topology& topology_;
  int rank_;
  Part part_;
};

}  // namespace

void sequential::reduce_scatter(Planner& plan, const Topology& topology, int rank) {
  const Grid grid(topology, rank, Part::whole);
  mesh::reduce_scatter(plan, grid.host_as_outer());
  nhr::reduce_scatter(plan, grid.seat_as_inner());
}

void sequential::all_gather(Planner& plan, const Topology& topology, int rank) {
  const Grid grid(topology, rank, Part::whole);
  nhr::all_gather(plan, grid.seat_as_inner());
  mesh::all_gather(plan, grid.host_as_outer());
}

void parallel::reduce_scatter(Planner& plan, const Topology& topology, int rank) {
  const Grid first(topology, rank, Part::first);
  const Grid second(topology, rank, Part::second);
  plan.cut_in_parts();
  plan.together([&] { mesh::reduce_scatter(plan, first.host_as_outer()); },
                [&] { nhr::reduce_scatter(plan, second.seat_as_outer()); });
  plan.together([&] { mesh::reduce_scatter(plan, second.host_as_inner()); },
                [&] { nhr::reduce_scatter(plan, first.seat_as_inner()); });
  plan.join_parts();
}

void parallel::all_gather(Planner& plan, const Topology& topology, int rank) {
  const Grid first(topology, rank, Part::first);
  const Grid second(topology, rank, Part::second);
  plan.cut_in_parts();
  plan.together([&] { mesh::all_gather(plan, second.host_as_inner()); },
                [&] { nhr::all_gather(plan, first.seat_as_inner()); });
  plan.together([&] { mesh::all_gather(plan, first.host_as_outer()); },
                [&] { nhr::all_gather(plan, second.seat_as_outer()); });
  plan.join_parts();
}

}  // namespace plait::comm
