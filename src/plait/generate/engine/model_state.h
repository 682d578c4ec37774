#pragma once

#include "plait/generate/cache/kv_cache.h"
#include "plait/generate/engine/model.h"

namespace plait {

/// Gives each block of the model's network its place in the pages, and sets the layout and the pages' sizes. If the
/// state is `for_one_step`, blocks take turns in the same places where they can.
void place_state(Model& model, DType kv_dtype, int64_t step_tokens, bool for_one_step, TensorParallelGroup& group);

/// What assigns the first `pages` of the model's pages to sequences.
KvCache make_cache(const Model& model, int64_t pages, const GeneratorOptions& options);

}  // namespace plait
