#include "plait/core/process.h"

#include <pthread.h>

namespace plait {
namespace {

int fork_count = 0;  // Written only in a new child, which has one thread.

[[maybe_unused]] const int kForkCounter = pthread_atfork(nullptr, nullptr, [] { ++fork_count; });

}  // namespace

int Process::forks() { return fork_count; }

}  // namespace plait
