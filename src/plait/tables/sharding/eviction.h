#pragma once

#include "plait/tables/sharding/rank_group.h"
#include "plait/tables/sharding/shard.h"

namespace plait::tables {

/// Applies the shard's policy, together with the `ranks` that hold the table's other rows. If `evicted` is given, it
/// gets the keys whose rows went.
void sweep(Shard& shard, const RankGroup& ranks, std::vector<Key>* evicted);

}  // namespace plait::tables
