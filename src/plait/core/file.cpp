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
  if (descriptor_ < 0) fail_to_read(path_);
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail<CheckpointError>(path_.string(), " is not a regular file");
  }
  size_ = status.st_size;
}

File::~File() { close(descriptor_); }

void File::read(int64_t offset, int64_t bytes, void* destination) const {
  for (int64_t done = 0; done < bytes;) {
    const int64_t got = pread(descriptor_, static_cast<char*>(destination) + done, bytes - done, offset + done);
    if (got < 0 && errno != EINTR) fail_to_read(path_);
    require<CheckpointError>(got != 0, path_.native(), " is truncated: it ends at byte ", offset + done);
    done += std::max<int64_t>(got, 0);
  }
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
