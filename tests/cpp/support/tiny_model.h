#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "plait/generate/generator.h"

namespace plait::test {

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  void write(const std::filesystem::path& name, const std::string& contents) const;

 private:
  std::filesystem::path path_;
};

/// The bytes of a safetensors file.
std::string safetensors(const std::string& header, const std::string& data);

/// A random two-layer Qwen3 of awkward sizes, one layer windowed, written to a folder.
class TinyModel : public TemporaryFolder {
 public:
  static constexpr int kVocabulary = 101;
  static constexpr int kPositions = 600;

  TinyModel();

  /// The log-probabilities of the token after each of `tokens`, from a plain float64 forward pass.
  std::vector<std::vector<double>> reference(const TokenIds& tokens) const;

  void write_weights() const;

  struct Tensor {
    std::vector<int64_t> shape;
    std::vector<float> data;
  };
  std::map<std::string, Tensor> tensors;
};

/// Passes if `action` throws a `Failure` whose message holds `words`.
template <class Failure, class Action>
testing::AssertionResult throws(const Action& action, const std::string& words) {
  try {
    action();
  } catch (const Failure& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "expected \"" << words << "\" in: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown; expected \"" << words << '"';
}

}  // namespace plait::test
