#include "plait/comm/group.h"

#include <algorithm>

namespace plait::comm {
namespace {

int64_t staging_offset(const Topology& topology, int rank) {
  const size_t peer_queues = topology.hosts()[topology.host_of(rank)].size();
  return round_up(static_cast<int64_t>(sizeof(RankControlBlock) + peer_queues * sizeof(PeerQueue)), 4 * kKiB);
}

int tag_of(const RankAddress& receiver, Traffic traffic) {
  return 1 + 2 * receiver.tag_space + static_cast<int>(traffic);
}

}  // namespace

std::shared_ptr<Mapping> Group::make_control_block(const CommSettings& settings, const Topology& topology, int rank) {
  const int64_t staging =
      AlgorithmSelector::kStagingBuffers * AlgorithmSelector(settings, topology).staging_buffer_bytes();
  auto block = Heap::of_this_process().reserve(staging_offset(topology, rank) + staging);
  reinterpret_cast<RankControlBlock*>(block->data())->memory.publish();
  return block;
}

Group::Group(std::shared_ptr<World> world, const CommSettings& settings, Topology topology, int rank,
             std::span<const RankAddress> rank_addresses, const std::shared_ptr<Mapping>& control_block)
    : world_(std::move(world)),
      settings_(settings),
      topology_(std::move(topology)),
      selector_(settings_, topology_),
      rank_(rank),
      staging_(control_block->data() + staging_offset(topology_, rank)) {
  for (const RankAddress& rank_address : rank_addresses) members_.push_back({rank_address});
  if (!topology_.one_host()) {
    const int most = world_->network()->max_tag();
    require<CommError>(tag_of(rank_addresses[rank], Traffic::point_to_point) <= most,
                       "split: the network's tags, which end at ", most, ", are used up after ",
                       rank_addresses[rank].tag_space - 1, " splits; call init again for more");
  }
  for (const int local : locals()) {
    GroupMember& member = members_[local];
    member.mapping = local == rank ? control_block : map(local, member.rank_address.control_block);
    member.control_block = reinterpret_cast<RankControlBlock*>(member.mapping->data());
    member.arrays.reserve(kMappingsKept);
  }
}

Group::~Group() {
  // A rank may leave while its neighbours are still reading what it staged, so the last rank to leave frees each
  // control block.
  for (const int local : locals()) {
    if (++control_block(local).released == std::ssize(locals())) members_[local].mapping->discard();
  }
}

Address Group::address_of(const std::byte* staged) const {
  const Mapping& own = *members_[rank_].mapping;
  return {own.range(), staged - own.data()};
}

std::shared_ptr<Mapping> Group::map(int neighbour, HeapRange range) const {
  return Heap::of_this_process().map(world_->heap_of(world_rank(neighbour)), range);
}

std::byte* Group::resolve(int neighbour, const Address& address) {
  GroupMember& member = members_[neighbour];
  if (address.range.start == member.rank_address.control_block.start) return member.mapping->data() + address.offset;
  auto& arrays = member.arrays;
  auto found = std::ranges::find_if(arrays, [&](const auto& array) { return array.first == address.range.start; });
  if (found == arrays.end()) {
    if (arrays.size() == kMappingsKept) arrays.pop_back();
    found = arrays.emplace(arrays.end(), address.range.start, map(neighbour, address.range));
  }
  std::rotate(arrays.begin(), found, found + 1);
  return arrays.front().second->data() + address.offset;
}

std::shared_ptr<Transfer> Group::make_transfer(int peer, Traffic traffic, bool outgoing, int64_t storage_bytes) const {
  auto transfer = std::make_shared<Transfer>();
  transfer->outgoing = outgoing;
  transfer->peer = world_rank(peer);
  transfer->tag = tag_of(members_[outgoing ? peer : rank_].rank_address, traffic);
  if (storage_bytes > 0) transfer->storage = allocate_host(storage_bytes);
  transfer->event = {members_[rank_].mapping, &own_control_block().event};
  return transfer;
}

void Group::start(const std::shared_ptr<Transfer>& transfer, std::span<std::byte> bytes) const {
  transfer->bytes = bytes;
  transfer->state = Transfer::State::pending;
  world_->network()->start(transfer);
}

}  // namespace plait::comm
