#pragma once

#include <array>
#include <optional>

#include "plait/tables/checkpoint/chain.h"

namespace plait::tables {

/// What a save leaves known of its folder, so that the next increment need neither list it nor read the whole chain.
/// Every method needs the folder's lock.
class FolderWatch {
 public:
  /// The folder must hold a complete chain and no leftovers.
  void start(const std::filesystem::path& folder);
  /// Whether it is sure that no file has come, gone or been renamed there since `start`.
  bool is_untouched(const std::filesystem::path& folder) const;
  /// Checks the files of `latest`, and of a few earlier saves in rotation, since a file that is cut short in place
  /// leaves no trace on its folder.
  void check_some_saves(const std::filesystem::path& folder, const Save& latest);

 private:
  /// The device, the inode, and the seconds and nanoseconds of the last modification and of the last change of status.
  using Stamp = std::array<int64_t, 6>;
  static std::optional<Stamp> stamp_of(const std::filesystem::path& folder);

  std::optional<Stamp> stamp_;
  /// A pointer to the save whose turn is next.
  std::optional<Json> next_;
};

}  // namespace plait::tables
