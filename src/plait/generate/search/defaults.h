#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "plait/generate/search/option_names.h"

namespace plait {

constexpr int64_t kMaxBeams = 256;

/// What a model family knows of its special tokens.
struct FamilyTokens {
  // For when no option names them:
  std::optional<int32_t> start;
  std::optional<int32_t> eos;

  TokenIds banned;  // Never generated.
};

/// A checkpoint's generation options: generation_config.json, or config.json if that is absent.
class Defaults {
 public:
  Defaults(const std::filesystem::path& folder, int64_t vocabulary, FamilyTokens family);

  const GenerateOptions& options() const { return parsed_.options; }
  /// The token that starts the decoder, given options that may name it.
  std::optional<int32_t> start(const GenerateOptions& given = {}) const;

  /// Fills what `given` leaves unset from the checkpoint's options, and checks the outcome.
  GenerateOptions complete(GenerateOptions given) const;

 private:
  std::filesystem::path file_;
  ParsedOptions parsed_;
  int64_t vocabulary_;
  FamilyTokens family_;
};

/// Throws unless all `tokens` are in the vocabulary.
void check_tokens(std::string_view name, std::span<const int32_t> tokens, int64_t vocabulary);

}  // namespace plait
