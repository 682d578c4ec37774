#include "plait/tables/device/device_table.h"

#include "plait/tables/runs.h"
#include "plait/tables/table_impl.h"

namespace plait::tables {
namespace {

using Access = Shard::Access;
using Claim = DeviceTier::Claim;
using Listing = IdSearch::Listing;

}  // namespace

DeviceTable::DeviceTable(TableImpl& table, KeyCodec codec, NamedDevice where, const DeviceTables& kernels)
    : table_(table),
      queue_(where, kernels),
      tier_(*table.store, queue_, codec),
      gradients_(queue_, tier_, codec),
      own_ids_(queue_, codec),
      other_ids_(queue_, codec) {}

DeviceTable::~DeviceTable() {
  try {
    queue_.run({}, [&] {
      queue_.await_aside();
      queue_.kernels.await_stream();
    });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a device that has failed runs nothing more.
  }
}

Shard& DeviceTable::shard() const { return table_.shard(); }

void DeviceTable::on_host(int64_t rows, FunctionRef<void()> body) const {
  queue_.on_host(rows * (shard().options.dim + kElementsPerId), body);
}

ops::Checker DeviceTable::checker(std::string_view call, const TensorView& ids, const Stream& stream) const {
  const NamedDevice& where = queue_.where;
  require(!ids || (ids.device == where.device && stream.gpu == where.gpu), call, ": tensors must be on ",
          name_of(where), " like table \"", shard().options.name, "\", got one on ", name_of({ids.device, stream.gpu}));
  return {call, {.device = where.device}, stream};
}

void DeviceTable::reset() {
  tier_.reset(shard().rows);
  gradients_.clear();
}

void DeviceTable::flush() {
  tier_.flush();
  queue_.run({}, [&] { gradients_.move_to(shard().gradients); });
}

void DeviceTable::require_good_offsets(const char* call, const IdBatch& batch, const IdTally& tally) const {
  if (!tally.has_bad_offsets) return;
  check_offsets({call, batch.offsets, {.gpu = queue_.where.gpu}}, batch.offsets, batch.count());
  fail(call, ": offsets changed during the call");
}

void DeviceTable::read_lookup(const Lookup& call, const Stream& stream) {
  const ops::Checker check = checker("lookup", call.bags.ids, stream);
  const bool timed = call.train && shard().evicts<ByTime>();
  check_lookup(check, call, check_bags(check, call.bags), shard().options.dim, timed);
  own_ids_.assign({.ids = call.bags.ids,
                   .offsets = call.bags.offsets,
                   .times = timed ? call.timestamps : TensorView(),
                   .padding_id = shard().options.padding_id},
                  call.train && shard().counts());
}

void DeviceTable::list_incoming(const DeviceIds& ids) {
  incoming_keys_.clear();
  incoming_slots_.clear();
  const std::span<const uint32_t> host_slots = shard().slots();
  for (size_t k = 0; k < ids.keys().size(); ++k) {
    if (ids.slots()[k] != ResidentRows::kDefaultSlot || !MemoryTier::holds_row(host_slots[k])) continue;
    incoming_keys_.push_back(ids.keys()[k]);
    incoming_slots_.push_back(host_slots[k]);
  }
}

int64_t DeviceTable::prepare_lookup(DeviceIds& ids, Access access, Claim claim) {
  const bool scores = access == Access::train && shard().options.evict;
  int64_t admitted = 0;
  for (bool has_room = false; !has_room;) {
    tier_.find(ids.batch(), scores ? Listing::all : Listing::absent, claim);
    const IdTally tally = ids.read_report(/*with_list=*/true);
    require_good_offsets("lookup", ids.batch(), tally);
    on_host(tally.listed, [&] {
      if (tally.listed > 0) tier_.settle();
      admitted = shard().prepare_lookup(ids.stats(), access);
      list_incoming(ids);
      has_room = tier_.make_room(tally.stamped, std::ssize(incoming_keys_) + admitted);
    });
  }
  return admitted;
}

void DeviceTable::finish_lookup(DeviceIds& ids, Access access) {
  on_host(std::ssize(ids.keys()), [&] {
    if (access == Access::train) {
      const KeyStats stats = ids.stats();
      shard().progress.latest_time = std::max(shard().progress.latest_time, stats.latest_time());
      const int64_t before = shard().rows.size();
      shard().record_lookup(host_backend(), stats, access);
      if (shard().rows.size() > before) list_incoming(ids);
    }
    tier_.fetch(incoming_keys_, incoming_slots_, /*ahead=*/false);
  });
  if (!incoming_keys_.empty()) tier_.find(ids.batch(), Listing::none, Claim::none);
}

void DeviceTable::write_output(const Lookup& call) {
  if (call.found) queue_.kernels.mark_found(own_ids_.batch(), static_cast<bool*>(call.found.data));
  pool(call, tier_.rows().values, own_ids_.weigh(call.bags));
}

void DeviceTable::pool(const Lookup& call, RowMatrix<const float> rows, const float* weights) {
  const IdBatch& batch = own_ids_.batch();
  const RowMatrix<float> out{call.out.floats(), call.out.strides[0]};
  queue_.kernels.pool_rows({rows, shard().options.dim, batch.slots, weights, batch.starts, batch.bags(), out});
}

void DeviceTable::lookup(const Lookup& call, const Stream& stream) {
  if (table_.routes_lookup(call.train)) return lookup_on_ranks(call, stream);
  const Access access = call.train ? Access::train : Access::read;
  read_lookup(call, stream);
  prepare_lookup(own_ids_, access, Claim::use);
  finish_lookup(own_ids_, access);
  write_output(call);
}

void DeviceTable::prefetch(const TensorView& ids) {
  TensorView on_device = ids;
  if (in_host_memory(ids)) {
    std::vector<int64_t> spare;
    lay_out_routed(0, ids.size(), /*dim=*/0);
    queue_.upload(routed_.ids, read_integers(ops::Checker("prefetch"), "ids", ids, spare));
    on_device = queue_.view_of(routed_.ids, ids.size());
  }
  other_ids_.assign({.ids = on_device, .padding_id = shard().options.padding_id}, /*counts=*/false);
  for (bool has_room = false; !has_room;) {
    tier_.find(other_ids_.batch(), Listing::absent, Claim::keep);
    const IdTally tally = other_ids_.read_report(/*with_list=*/true);
    if (tally.listed == 0) return;
    on_host(tally.listed, [&] {
      tier_.settle();
      list_prefetchable(other_ids_.keys(), tier_.most_rows() - tally.stamped);
      has_room = tier_.make_room(tally.stamped, std::ssize(incoming_keys_));
      if (has_room) tier_.fetch(incoming_keys_, incoming_slots_, /*ahead=*/true);
    });
  }
}

// Rows on disk go only as far as the host's memory, on the store's own thread.
void DeviceTable::list_prefetchable(std::span<const Key> keys, int64_t most) {
  shard().rows.locate(keys, locations_);
  shard().rows.touch(locations_);
  incoming_keys_.clear();
  incoming_slots_.clear();
  std::vector<Key> on_disk;
  for (size_t k = 0; k < keys.size(); ++k) {
    const uint32_t slot = locations_.slots[k];
    if (slot == KeyLocations::kOnDisk) {
      on_disk.push_back(keys[k]);
    } else if (MemoryTier::holds_row(slot) && std::ssize(incoming_keys_) < most) {
      incoming_keys_.push_back(keys[k]);
      incoming_slots_.push_back(slot);
    }
  }
  if (!on_disk.empty()) table_.store->prefetch(shard().rows, this, on_disk);
}

bool DeviceTable::shard_reads_gradient_ids() const { return shard().options.admit_after || shard().options.evict; }

IdTally DeviceTable::stage_own(const Gradient& call, const Stream& stream, bool is_routed) {
  const ops::Checker check = checker("accumulate", call.bags.ids, stream);
  const int64_t dim = shard().options.dim;
  const RowMatrix<float> gradients =
      read_rows(check, "grads", call.grads, check_bags(check, call.bags, call.found), dim);
  own_ids_.assign({.ids = call.bags.ids, .offsets = call.bags.offsets, .padding_id = shard().options.padding_id},
                  /*counts=*/false);
  gradients_.take_from(shard().gradients, dim);
  const IdTally tally = gradients_.stage(own_ids_, {gradients, dim, call.bags, call.found, call.scale, !is_routed},
                                         is_routed || shard_reads_gradient_ids());
  require_good_offsets("accumulate", own_ids_.batch(), tally);
  table_.require_finite(!tally.has_non_finite_sum);
  return tally;
}

void DeviceTable::commit_gradients(const DeviceIds& ids, const IdTally& tally) {
  on_host(std::ssize(ids.keys()), [&] { gradients_.commit(ids, tally, shard().record_gradients(ids.keys())); });
}

void DeviceTable::accumulate(const Gradient& call, const Stream& stream) {
  if (table_.ranks.size() > 1) return accumulate_on_ranks(call, stream);
  commit_gradients(own_ids_, stage_own(call, stream, /*is_routed=*/false));
}

void DeviceTable::prepare_step() {
  gradients_.take_from(shard().gradients, shard().options.dim);
  if (gradients_.are_located()) return;
  other_ids_.assign(
      {.ids = queue_.view_of(gradients_.pending().ids, gradients_.count()), .padding_id = shard().options.padding_id},
      /*counts=*/false);
  try {
    prepare_lookup(other_ids_, Access::read, Claim::keep);
  } catch (const OutOfMemoryError& error) {
    fail<OutOfMemoryError>("table \"", shard().options.name,
                           "\" has gradients for more rows than a step can hold, and keeps them: ", error.what());
  }
  finish_lookup(other_ids_, Access::read);
  gradients_.locate(other_ids_.batch().slots);
}

void DeviceTable::step(const UpdateRule& rule, float scale) {
  if (gradients_.count() == 0) return;
  tier_.mark_changed();
  queue_.kernels.apply_gradients(tier_.rows(), gradients_.pending(), gradients_.count(), scale, rule);
  gradients_.clear();
}

std::vector<double> DeviceTable::squared_gradient_norms() {
  prepare_step();
  double* squares = nullptr;
  queue_.lay_out(squares_, [&](Carver& carver) { squares = carver.take<double>(gradients_.count()); });
  queue_.kernels.square_gradients(gradients_.pending(), gradients_.count(), squares);
  return queue_.download(squares, gradients_.count());
}

}  // namespace plait::tables
