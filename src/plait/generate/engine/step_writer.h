#pragma once

// Describing a job's work in a step, once the scheduler has found it pages.

#include "plait/core/function_ref.h"
#include "plait/generate/engine/job.h"
#include "plait/generate/engine/step.h"
#include "plait/generate/engine/step_masks.h"

namespace plait {

/// Adds the job's source to the encoder's batch. Its keys and values go to the pages that `branch` holds for them.
void write_source(Step& step, const Job& job, const Branch& branch, const StateLayout& layout);

/// Adds `tokens`, from `first` to the end of `table`, to a batch.
const BatchedSequence& write_sequence(TokenBatch& batch, const TokenIds& tokens, const PageTable& table, int64_t first,
                                      const StateLayout& layout, int64_t bidirectional = 0);

/// Adds the branch's tokens likewise to the decoder's batch, with all else that its job gives them.
void write_inputs(Step& step, const Job& job, const Branch& branch, int64_t first, const StateLayout& layout);

/// Adds a selection for each token to be chosen or scored from the inputs just written, and calls `on_selection(branch
/// index)` for each.
void write_outputs(Step& step, StepMasks& masks, Job& job, int32_t index, FunctionRef<void(int32_t)> on_selection);

}  // namespace plait
