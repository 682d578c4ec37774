#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace plait {

/// Whether an occurrence of `text` ends within the last of `tokens`. It may start in any earlier one.
bool completes(std::span<const int32_t> tokens, std::span<const std::string> token_bytes, std::string_view text);

}  // namespace plait
