#pragma once

#include "plait/backend/cpu/kernels/attention/attention.h"
#include "plait/backend/strided_operands.h"

namespace plait::cpu::PLAIT_ISA {

/// Whether so few queries read each key, and the keys are stored so plainly, that `attend_decoding` is the faster way.
bool suits_decoding(const StridedAttentionArgs& args);

/// Reads keys and values where they are, for all heads together, since a token's heads usually lie side by side.
void attend_decoding(const StridedAttentionArgs& args, const ScoreRules& rules);

}  // namespace plait::cpu::PLAIT_ISA
