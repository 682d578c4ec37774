#pragma once

#include "plait/backend/cpu/kernels/strided_row.h"
#include "plait/backend/dropout_draws.h"

namespace plait::cpu::PLAIT_ISA {

/// One query's dropout, as a factor for each key.
class Dropout {
 public:
  Dropout(const ops::Attention& call, int64_t batch, int64_t head, int64_t query)
      : given_(row_of(call.dropout_mask, batch, head, query)),
        threshold_(DropoutDraws::threshold(call.dropout_p)),
        gain_(1 / (1 - call.dropout_p)),
        draws_(call.seed, call.offset, batch, head, query) {}

  static bool applies(const ops::Attention& call) { return call.dropout_p > 0 || call.dropout_mask; }

  Floats factors(int64_t first_key) const {
    if (given_) return given_.load(first_key) != 0.0F ? splat(gain_) : Floats{};
    const Words bits = draws_.at(as<Words>(lane_numbers()) + static_cast<uint32_t>(first_key));
    return bits >= threshold_ ? splat(gain_) : Floats{};
  }

 private:
  StridedRow given_;
  uint32_t threshold_;
  float gain_;
  DropoutDraws draws_;
};

}  // namespace plait::cpu::PLAIT_ISA
