#pragma once

// Reading the parts of config.json that families share.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plait/core/json.h"
#include "plait/generate/models/decoder.h"

namespace plait {

/// A positive size or count.
int64_t read_size(const Json& value, std::optional<int64_t> fallback = {});
double read_positive(const Json& value, std::optional<double> fallback = {});
Activation read_activation(const Json& value, const std::string& fallback);

/// Throws if `value` is set to other than false: it would change the output, and is not implemented.
void refuse_if_set(const Json& value);

void check_heads(const Decoder& decoder);

/// Loads the token embeddings and the head. A stored head wins; a tied matrix may be stored under either name.
void load_vocabulary(Decoder& decoder, Weights& weights, const std::string& embeddings, bool tied);

/// Each layer's window, or 0. The layers from `first_windowed` on have one, unless `layer_types` says otherwise.
class Windows {
 public:
  Windows() = default;
  Windows(const Json& config, bool enabled, int64_t first_windowed);

  int64_t operator[](int64_t layer) const;

 private:
  int64_t size_ = 0;
  int64_t first_windowed_ = 0;
  std::vector<bool> windowed_;
};

}  // namespace plait
