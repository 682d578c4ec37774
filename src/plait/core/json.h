#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/core/check.h"

namespace plait {

/// A read-only JSON value that knows where it came from, so that a wrong one can be named:
/// "config.json: rope_scaling.factor must be a number, got "8"".
class Json {
 public:
  static constexpr int64_t kMaxBytes = 100'000'000;  // The safetensors format's own limit on a header.
  static constexpr int kMaxDepth = 64;

  /// Text from a checkpoint's `file`, whose faults are CheckpointErrors; with no file, from a caller's arguments.
  static Json parse(std::string_view text, const std::string& file = "");
  static Json read(const std::filesystem::path& file);

  /// False for null, and for a member that is missing.
  explicit operator bool() const;
  bool is_array() const;
  bool equals(const Json& other) const;
  /// As JSON text, cut short if it is long.
  std::string describe() const;

  bool has(const std::string& key) const;
  Json operator[](const std::string& key) const;
  std::vector<std::pair<std::string, Json>> members() const;
  std::vector<Json> items() const;

  /// T is bool, int32_t, int64_t, uint64_t, float, double or std::string.
  template <class T>
  T as() const;

  template <class T>
  T value_or(const T& fallback) const {
    return *this ? as<T>() : fallback;
  }

  /// Throws "<where> must be <expectation>, got <value>" unless `holds`.
  template <class... Parts>
  void expect(bool holds, const Parts&... expectation) const {
    if (!holds) reject(concat(expectation...));
  }

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const void* value, std::string name)
      : document_(std::move(document)), value_(value), name_(std::move(name)) {}

  [[noreturn]] void reject(const std::string& expectation) const;

  std::shared_ptr<const Document> document_;
  const void* value_;  // An nlohmann::json. Its header takes seconds to compile, so only json.cpp includes it.
  std::string name_;
};

}  // namespace plait
