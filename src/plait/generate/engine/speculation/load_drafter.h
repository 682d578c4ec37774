#pragma once

#include <filesystem>
#include <memory>

#include "plait/generate/engine/speculation/drafter.h"

namespace plait {

/// The drafter that `options` ask for beside `target`, which was loaded from `folder`, or null. Only rank 0 drafts.
std::unique_ptr<Drafter> load_drafter(const std::filesystem::path& folder, const GeneratorOptions& options,
                                      const Model& target, Runner& target_runner, const WeightShard& shard);

}  // namespace plait
