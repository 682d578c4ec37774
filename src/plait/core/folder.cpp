#include "plait/core/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <thread>

#include "plait/core/interruption.h"
#include "plait/core/output_file.h"

namespace plait {

Folder::Folder(std::filesystem::path path, Use use) : path_(std::move(path)), use_(use) {
  if (use == Use::writing && access(path_.c_str(), F_OK) != 0 && errno == ENOENT && !path_.empty()) {
    const Folder parent(path_.has_parent_path() ? path_.parent_path() : ".", Use::writing);
    if (mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST) fail_on_disk("make the folder", path_);
    parent.sync();
  }
  descriptor_ = Descriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (descriptor_.number() < 0) fail_on_disk("open the folder", path_);
}

// Closing would not be enough: forked children share the lock.
Folder::~Folder() {
  if (process_.is_this_one()) flock(descriptor_.number(), LOCK_UN);
}

bool Folder::try_lock() const {
  return flock(descriptor_.number(), (use_ == Use::writing ? LOCK_EX : LOCK_SH) | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void Folder::lock() const {
  while (!try_lock()) {
    Interruption::heed();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void Folder::sync() const {
  if (fsync(descriptor_.number()) != 0 && errno != EINVAL) fail_on_disk("sync", path_);
}

void Folder::remove_files(FunctionRef<bool(const std::string&)> chosen) const {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path_, error), end; entry != end; entry.increment(error)) {
    if (chosen(entry->path().filename())) unlink(entry->path().c_str());
  }
}

}  // namespace plait
