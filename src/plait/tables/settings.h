#pragma once

// Checking options, and spelling them as JSON. Checkpoints and the Python package use the same spelling.

#include "plait/core/json.h"
#include "plait/tables/options.h"

namespace plait::tables {

void check_table_options(const Options& options);

JsonObject to_json(const Options& options);
Options options_from(const Json& json);
Sharding sharding_named(std::string_view name);

/// What the layout of a table's files follows, as in "dim 8, Adam and no eviction".
std::string describe_layout(const Options& options);

}  // namespace plait::tables
