#include "plait/core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "plait/core/check.h"

namespace plait {
namespace {

[[noreturn]] void fail_to_read(const std::filesystem::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail<CheckpointError>("cannot read ", path.string(), ": ", reason);
}

}  // namespace

// O_NONBLOCK does nothing to a regular file, and keeps a named pipe from hanging us.
File::File(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_.number() < 0) fail_to_read(path_);
  struct stat status{};
  require<CheckpointError>(fstat(descriptor_.number(), &status) == 0 && S_ISREG(status.st_mode), path_.native(),
                           " is not a regular file");
  size_ = status.st_size;
}

void File::read(int64_t offset, int64_t bytes, void* destination) const {
  const int64_t got = descriptor_.read(offset, {static_cast<std::byte*>(destination), static_cast<size_t>(bytes)});
  if (got < 0) fail_to_read(path_);
  require<CheckpointError>(got == bytes, path_.native(), " is truncated: it ends at byte ", offset + got);
}

std::string File::read(int64_t offset, int64_t bytes) const {
  std::string contents(bytes, '\0');
  read(offset, bytes, contents.data());
  return contents;
}

void File::reject_lfs_pointer() const {
  require<CheckpointError>(!read(0, std::min<int64_t>(size_, 64)).starts_with("version https://git-lfs"),
                           path_.native(), " is a Git LFS pointer, not the file itself; run `git lfs pull`");
}

}  // namespace plait
