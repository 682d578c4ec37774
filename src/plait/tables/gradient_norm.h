#pragma once

// What a framework needs to clip a table's gradients together with those of dense weights.

#include "plait/tables/tables.h"

namespace plait::tables {

/// Whether any rank has accumulated a gradient since the last step. It needs no other rank.
bool has_gradients(const Table& table);

/// The sum of the squares of the gradients that the next step would apply, over all ranks, which all call it.
double squared_gradient_norm(const Table& table, Stream stream = {});

}  // namespace plait::tables
