#include "plait/generate/search/stop_strings.h"

#include <utility>

namespace plait {

bool completes(std::span<const int32_t> tokens, std::span<const std::string> token_bytes, std::string_view text) {
  // Models often pad their vocabulary beyond the tokenizer's.
  const auto spelling = [&](size_t index) {
    return std::cmp_less(tokens[index], token_bytes.size()) ? token_bytes[tokens[index]] : std::string_view();
  };
  for (std::string_view last = spelling(tokens.size() - 1); !last.empty(); last.remove_suffix(1)) {
    std::string_view unmatched = text;
    std::string_view piece = last;
    for (size_t index = tokens.size() - 1; !piece.ends_with(unmatched); piece = spelling(--index)) {
      if (index == 0 || !unmatched.ends_with(piece)) break;
      unmatched.remove_suffix(piece.size());
    }
    if (piece.ends_with(unmatched)) return true;
  }
  return false;
}

}  // namespace plait
