#pragma once

#include <string>

#include "plait/generate/models/config.h"

namespace plait {

/// A family's mixture of experts.
struct Mixture {
  /// `count` and `chosen` are for a config.json that leaves them out.
  Mixture(const Json& config, int64_t inner, int64_t count, int64_t chosen, bool renormalise);

  /// One layer's router and experts, under any of the names that transformers has saved them by.
  FeedForward load(Weights& weights, const std::string& layer, int64_t width, Activation activation) const;

  int64_t inner;
  int64_t count;
  int64_t chosen;
  bool renormalise;
};

}  // namespace plait
