// How ranks find each other.

#include "plait/comm/rendezvous.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <random>

#include "plait/comm/session.h"
#include "plait/core/interruption.h"

namespace plait::comm {
namespace {

constexpr int kMaxNeighbours = 1024;

/// What neighbours tell each other, along with their heaps.
struct Greeting {
  /// Raise it when anything that ranks exchange changes.
  int protocol = 1;
  int rank = 0;
  int size = 0;
  Settings settings;
  Place desk;
  cpu_set_t cpus{};
};

/// Ends a wait for ranks to arrive.
class Patience {
 public:
  explicit Patience(Seconds timeout) : timeout_(timeout) {}

  /// Sleeps briefly, or until a socket has news. If `missing` is empty, it is not known who is.
  void wait(std::span<const int> missing, std::vector<pollfd> sockets = {}) const {
    const Seconds waited = Clock::now() - start_;
    if (waited >= timeout_) {
      constexpr size_t kMaxNamed = 8;
      const std::string who = missing.empty() ? "some ranks"
                                              : concat(missing.size() > 1 ? "ranks " : "rank ",
                                                       plait::join(missing.first(std::min(missing.size(), kMaxNamed))),
                                                       missing.size() > kMaxNamed ? " and more" : "");
      fail<CommError>("init: ", who, " did not join within the timeout of ", timeout_.count(), " s");
    }
    poll(sockets.data(), sockets.size(), static_cast<int>(std::clamp(waited.count() * 100, 1.0, 20.0)));
    Interruption::heed();
  }

 private:
  Seconds timeout_;
  Clock::time_point start_ = Clock::now();
};

std::string socket_name(uint64_t key, int rank) {
  return concat("plait/", geteuid(), '/', std::hex, key, '/', std::dec, rank);
}

void compare_settings(int rank, const Settings& own, int peer, const Settings& theirs) {
  require<CommError>(own == theirs, "init: the ranks disagree: rank ", rank, " has ", own, ", but rank ", peer, " has ",
                     theirs);
}

/// Connects the ranks of one host, each to each. Higher ranks call lower ones, and greet first.
class Meeting {
 public:
  Meeting(Socket listener, uint64_t key, const Greeting& own, const std::vector<int>& locals)
      : listener_(std::move(listener)), key_(key), own_(own), missing_(locals) {
    std::erase(missing_, own.rank);
    uncalled_.assign(missing_.begin(), std::ranges::lower_bound(missing_, own.rank));
  }

  void hold(const Patience& patience) {
    while (true) {
      std::erase_if(uncalled_, [&](int rank) { return call(rank); });
      while (std::optional<Socket> socket = listener_.accept()) {
        if (socket->is_same_user()) strangers_.push_back({std::move(*socket), kNobody});
      }
      strangers_.remove_if([&](Stranger& stranger) { return hear(stranger); });
      if (missing_.empty()) return;
      std::vector<pollfd> sockets{{listener_.number(), POLLIN}};
      for (const Stranger& stranger : strangers_) sockets.push_back({stranger.socket.number(), POLLIN});
      patience.wait(missing_, sockets);
    }
  }

  std::map<int, Job::Neighbour> neighbours;
  std::map<int, Greeting> greetings;

 private:
  /// A connection that has not greeted yet.
  struct Stranger {
    Socket socket;
    int called;  // kNobody if it called this rank.
  };

  void greet(const Socket& socket) const {
    socket.send(std::as_bytes(std::span(&own_, 1)), Heap::of_this_process().file());
  }

  bool call(int rank) {
    std::optional<Socket> socket = Socket::connect(socket_name(key_, rank));
    if (!socket) return false;
    require<CommError>(socket->is_same_user(), "init: another user's process is posing as rank ", rank);
    greet(*socket);
    strangers_.push_back({std::move(*socket), rank});
    return true;
  }

  /// Returns whether it is a stranger no longer.
  bool hear(Stranger& stranger) {
    Greeting theirs;
    Descriptor heap;
    const std::optional<size_t> size = stranger.socket.receive(std::as_writable_bytes(std::span(&theirs, 1)), heap);
    if (!size) return false;
    if (size == 0 && stranger.called == kNobody) return true;  // It only wanted to know whether this is its host.
    require<CommError>(size != 0, "init: rank ", stranger.called, " has died, or exited early");
    if (stranger.called == kNobody) greet(stranger.socket);
    require<CommError>(size == sizeof(Greeting) && theirs.protocol == own_.protocol,
                       "init: another rank runs another version of Plait");
    require<CommError>(theirs.size == own_.size, "init: the ranks disagree: rank ", own_.rank, " is one of ", own_.size,
                       ", but rank ", theirs.rank, " is one of ", theirs.size);
    require<CommError>(std::erase(missing_, theirs.rank) == 1, "init: two processes claim to be rank ", theirs.rank);
    greetings[theirs.rank] = theirs;
    neighbours.emplace(theirs.rank, Job::Neighbour{std::move(stranger.socket), std::move(heap)});
    return true;
  }

  Socket listener_;
  uint64_t key_;
  Greeting own_;
  std::vector<int> missing_;
  std::vector<int> uncalled_;
  std::list<Stranger> strangers_;
};

/// What a rank knows once it has found its host.
struct Arrival {
  Socket listener;
  uint64_t key;
  int rank;
  Topology topology;
  std::unique_ptr<Transport> network;
};

std::unique_ptr<Group> form_group(Arrival arrival, const Settings& settings, const Patience& patience) {
  const auto& [rank, topology] = std::tie(arrival.rank, arrival.topology);
  const std::vector<int>& locals = topology.hosts()[topology.host_of(rank)];
  require(locals.size() <= kMaxNeighbours, "init: a host may have up to ", kMaxNeighbours, " ranks, got ",
          locals.size());
  const std::shared_ptr<Mapping> desk = Group::make_desk(settings, topology, rank);
  Greeting own{.rank = rank, .size = topology.ranks(), .settings = settings, .desk = desk->place()};
  sched_getaffinity(0, sizeof(own.cpus), &own.cpus);
  Meeting meeting(std::move(arrival.listener), arrival.key, own, locals);
  meeting.hold(patience);

  std::vector<Card> cards(topology.ranks());
  for (int peer = 0; peer < topology.ranks(); ++peer) cards[peer].job_rank = peer;
  cpu_set_t cpus = own.cpus;
  int cpu_sharers = 1;
  for (const auto& [peer, greeting] : meeting.greetings) {
    compare_settings(rank, settings, peer, greeting.settings);
    cards[peer].desk = greeting.desk;
    CPU_OR(&cpus, &cpus, &greeting.cpus);
    cpu_set_t common;
    CPU_AND(&common, &own.cpus, &greeting.cpus);
    cpu_sharers += CPU_COUNT(&common) > 0 ? 1 : 0;
  }
  const bool crowded = CPU_COUNT(&cpus) < std::ssize(locals);
  auto job = std::make_shared<Job>(std::move(meeting.neighbours), std::move(arrival.network), crowded, cpu_sharers);
  return std::make_unique<Group>(std::move(job), settings, topology, rank, cards, desk);
}

Communicator open(Arrival arrival, const Options& options, const Patience& patience) {
  Communicator communicator =
      Session::open(form_group(std::move(arrival), Settings(options), patience), options.timeout);
  // After this no rank is listening, so the same names can serve the next communicator.
  communicator.barrier();
  return communicator;
}

template <class T>
std::vector<T> exchange(Transport& transport, const T& own, const Patience& patience) {
  transport.offer({reinterpret_cast<const char*>(&own), sizeof(T)});
  while (true) {
    const std::vector<std::string> offers = transport.offers();
    std::vector<T> all(transport.size());
    std::vector<int> missing;
    for (int rank = 0; rank < transport.size(); ++rank) {
      if (offers[rank].empty()) missing.push_back(rank);
      require<CommError>(offers[rank].empty() || offers[rank].size() == sizeof(T), "init: rank ", rank,
                         " runs another version of Plait");
      offers[rank].copy(reinterpret_cast<char*>(&all[rank]), sizeof(T));
    }
    if (missing.empty()) return all;
    if (missing.size() == all.size()) missing.clear();
    patience.wait(missing);
  }
}

void check_size(int rank, int size) {
  require(1 <= size && size <= kMaxRanks, "init: size must be from 1 to ", kMaxRanks, ", got ", size);
  require(0 <= rank && rank < size, "init: rank must be from 0 to ", size - 1, ", got ", rank);
}

uint64_t random_key() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

Socket listen(uint64_t key, int rank) {
  std::optional<Socket> listener = Socket::listen(socket_name(key, rank));
  if (!listener) fail<CommError>("init: two processes claim to be rank ", rank, " of a job with this name");
  return std::move(*listener);
}

}  // namespace

Communicator join(std::string_view job, int rank, int size, const Options& options) {
  check_size(rank, size);
  const uint64_t key = size == 1 ? random_key() : std::hash<std::string_view>()(job);
  return open({listen(key, rank), key, rank, Topology::spread(size, 1)}, options, Patience(options.timeout));
}

Communicator join(std::unique_ptr<Transport> transport, const Options& options) {
  struct Proposal {
    uint64_t key = 0;
    Settings settings;
  };
  const int rank = transport->rank();
  check_size(rank, transport->size());
  const Patience patience(options.timeout);
  const Proposal own{random_key(), Settings(options)};
  const std::vector<Proposal> proposals = exchange(*transport, own, patience);
  for (int peer = 0; peer < transport->size(); ++peer)
    compare_settings(rank, own.settings, peer, proposals[peer].settings);

  const uint64_t key = proposals.front().key;
  Socket listener = listen(key, rank);
  exchange(*transport, rank, patience);  // Now all are listening.
  const auto answers = [&](int peer) {
    const std::optional<Socket> socket = Socket::connect(socket_name(key, peer));
    return socket && socket->is_same_user();
  };
  int first_of_host = 0;
  while (first_of_host < rank && !answers(first_of_host)) ++first_of_host;
  Topology topology(exchange(*transport, first_of_host, patience));
  if (topology.one_host()) {
    transport.reset();
  } else {
    transport->connect();
  }
  return open({std::move(listener), key, rank, std::move(topology), std::move(transport)}, options, patience);
}

}  // namespace plait::comm
