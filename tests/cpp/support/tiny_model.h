#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <random>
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

/// A folder with random weights.
class RandomModel : public TemporaryFolder {
 public:
  static constexpr int kVocabulary = 101;

  void write_weights() const;

  struct Tensor {
    std::vector<int64_t> shape;
    std::vector<float> data;
  };
  std::map<std::string, Tensor> tensors;

 protected:
  /// Adds `name`.weight.
  void make(const std::string& name, const std::vector<int64_t>& shape);

 private:
  std::mt19937 random_{7};
};

/// A two-layer T5 of awkward sizes.
class TinyT5 : public RandomModel {
 public:
  TinyT5();
};

/// A two-layer Qwen3 of awkward sizes, one layer windowed.
class TinyModel : public RandomModel {
 public:
  static constexpr int kPositions = 600;

  TinyModel();

  /// The log-probabilities of the token after each of `tokens`, from a plain float64 forward pass.
  std::vector<std::vector<double>> reference(const TokenIds& tokens) const;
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
