#pragma once

// From a table's options to what its kernels take.

#include "plait/backend/backend.h"
#include "plait/tables/options.h"

namespace plait::tables {

/// How many floats of optimizer state a row has.
int64_t state_width(const Options& options);

/// For the table's `count`th update, from 1.
UpdateRule update_rule(const Optimizer& optimizer, int64_t count);

/// The optimizer state of a row that has had no update.
std::vector<float> first_state(const Options& options);

/// Gives new rows their first values and state.
void initialize_rows(const HostBackend& backend, const Options& options, std::span<const int64_t> ids,
                     std::span<const uint32_t> slots, RowMatrix<float> values, RowMatrix<float> state);

}  // namespace plait::tables
