#include "plait/tables/checkpoint/folder_watch.h"

#include <sys/stat.h>

namespace plait::tables {

std::optional<FolderWatch::Stamp> FolderWatch::stamp_of(const std::filesystem::path& folder) {
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0) return std::nullopt;
  return Stamp{static_cast<int64_t>(status.st_dev),
               static_cast<int64_t>(status.st_ino),
               status.st_mtim.tv_sec,
               status.st_mtim.tv_nsec,
               status.st_ctim.tv_sec,
               status.st_ctim.tv_nsec};
}

// A file system's clock ticks so slowly that a change just after this call could leave the folder's time as it is. So
// the time is set back by the smallest step. Where that fails, the folder never counts as untouched.
void FolderWatch::start(const std::filesystem::path& folder) {
  stamp_.reset();
  std::error_code error;
  const auto modified = last_write_time(folder, error);
  if (!error) last_write_time(folder, modified - std::chrono::nanoseconds(1), error);
  if (!error && last_write_time(folder, error) < modified && !error) stamp_ = stamp_of(folder);
}

bool FolderWatch::is_untouched(const std::filesystem::path& folder) const {
  return stamp_ && stamp_ == stamp_of(folder);
}

void FolderWatch::check_some_saves(const std::filesystem::path& folder, const Save& latest) {
  constexpr int kEarlierSaves = 4;
  check_files(folder, latest);
  Json pointer = next_.value_or(latest.record["parent"]);
  for (int i = 0; i < kEarlierSaves && pointer; ++i) {
    const Save save = read_record(folder, pointer);
    check_files(folder, save);
    pointer = save.record["parent"];
  }
  next_ = pointer ? std::optional(pointer) : std::nullopt;
}

}  // namespace plait::tables
