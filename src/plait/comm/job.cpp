#include "plait/comm/job.h"

#include <poll.h>

#include <iomanip>

namespace plait::comm {

std::vector<int> Job::gone() const {
  std::vector<int> ranks;
  for (const auto& [rank, neighbour] : neighbours_) {
    pollfd socket{.fd = neighbour.socket.number()};
    if (poll(&socket, 1, 0) > 0) ranks.push_back(rank);
  }
  return ranks;
}

void Job::announce(const Notice& notice) const {
  network_->announce(
      concat(notice.group, ' ', notice.rank, ' ', notice.round, ' ', notice.awaited, ' ', std::quoted(notice.failure)));
}

std::map<int, Notice> Job::notices(uint64_t group) {
  const std::vector<std::string> news = network_->announcements();
  const std::scoped_lock lock(mutex_);
  for (const std::string& text : news) {
    Notice notice;
    std::istringstream(text) >> notice.group >> notice.rank >> notice.round >> notice.awaited >>
        std::quoted(notice.failure);
    Notice& latest = notices_[notice.group][notice.rank];
    if (latest.failure.empty()) latest = notice;
  }
  return notices_[group];
}

}  // namespace plait::comm
