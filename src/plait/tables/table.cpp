#include "plait/core/system.h"
#include "plait/tables/gradient_norm.h"
#include "plait/tables/runs.h"
#include "plait/tables/settings.h"
#include "plait/tables/table_impl.h"

namespace plait::tables {
namespace {

template <class Body>
auto with_lock(const Table& table, const Body& body) {
  TableImpl& impl = TableImpl::of(table);
  const Store::Lock lock(*impl.store);
  return body(impl);
}

/// Runs `body` under the store's lock, on as many threads as `count_ids(impl)` ids are worth. On a device, the
/// work that stays on the host chooses its own threads.
void run_locked(const Table& table, Stream stream, FunctionRef<int64_t(TableImpl&)> count_ids,
                FunctionRef<void(TableImpl&, const HostBackend&)> body) {
  with_lock(table, [&](TableImpl& impl) {
    const double elements =
        static_cast<double>(count_ids(impl)) * static_cast<double>(impl.shard().options.dim + kElementsPerId);
    if (stream.threads == 0) stream.threads = std::max(1, default_threads() / impl.ranks.on_this_host());
    if (impl.device() != nullptr) return impl.device()->queue().run(stream, [&] { body(impl, host_backend()); });
    ops::launch(stream, elements, [&](const HostBackend& backend) { body(impl, backend); });
  });
}

/// As with operators, a call with tensors on a GPU runs on the default stream unless it names another.
Stream for_tensors(Stream stream, std::initializer_list<TensorView> tensors) {
  if (!stream.cuda && !std::ranges::all_of(tensors, in_host_memory)) stream.cuda = nullptr;
  return stream;
}

auto size_of(const TensorView& ids) {
  return [&](TableImpl&) { return ids.shape[0]; };
}

int64_t entries_to_sweep(TableImpl& impl) {
  return impl.shard().options.evict ? impl.shard().rows.index().size() / 16 : 0;
}

void change_options(const Table& table, FunctionRef<void(Options&)> change) {
  with_lock(table, [&](TableImpl& impl) {
    Options options = impl.shard().options;
    change(options);
    check_table_options(options);
    impl.shard().options = options;
  });
}

}  // namespace

Table::Table(const Options& options, const Placement& placement) : impl_(std::make_unique<TableImpl>(placement)) {
  with_lock(*this, [&](TableImpl& impl) {
    std::unique_ptr<Shard> shard;
    std::string description;
    impl.ranks.agree([&] { return concat("Table on a ", device_kind(impl.where().device), " with ", description); },
                     [&](CallReport&) {
                       description = to_json(options).text();
                       shard = impl.make_shard(options);
                     });
    impl.adopt(std::move(shard), 0);
    impl.connect_devices();
  });
}

Table::Table(std::unique_ptr<TableImpl> impl) : impl_(std::move(impl)) {}
Table::Table(Table&& other) noexcept = default;
Table& Table::operator=(Table&& other) noexcept = default;
Table::~Table() = default;

void Table::lookup(const Lookup& call, Stream stream) {
  stream = for_tensors(stream, {call.bags.ids});
  run_locked(*this, stream, size_of(call.bags.ids),
             [&](TableImpl& impl, const HostBackend& backend) { impl.lookup(backend, call, stream); });
}

void Table::prefetch(const TensorView& ids, Stream stream) {
  stream = for_tensors(stream, {ids});
  run_locked(*this, stream, size_of(ids), [&](TableImpl& impl, const HostBackend&) { impl.prefetch(ids, stream); });
}

void Table::accumulate(const Gradient& call, Stream stream) {
  stream = for_tensors(stream, {call.bags.ids});
  run_locked(*this, stream, size_of(call.bags.ids),
             [&](TableImpl& impl, const HostBackend& backend) { impl.accumulate(backend, call, stream); });
}

void Table::step(float scale, Stream stream) {
  const auto work = [](TableImpl& impl) { return std::ssize(impl.shard().gradients.keys()) + entries_to_sweep(impl); };
  run_locked(*this, stream, work, [&](TableImpl& impl, const HostBackend& backend) { impl.step(backend, scale); });
}

bool has_gradients(const Table& table) {
  return with_lock(table, [](TableImpl& impl) { return impl.shard().progress.has_gradient; });
}

double squared_gradient_norm(const Table& table, Stream stream) {
  double norm = 0;
  run_locked(
      table, stream, [](TableImpl& impl) { return std::ssize(impl.shard().gradients.keys()); },
      [&](TableImpl& impl, const HostBackend&) { norm = impl.squared_gradient_norm(); });
  return norm;
}

void Table::zero_grad() {
  with_lock(*this, [](TableImpl& impl) {
    impl.shard().gradients.clear();
    if (impl.device() != nullptr) impl.device()->zero_grad();
    impl.shard().progress.has_gradient = false;
  });
}

int64_t Table::sweep(Stream stream) {
  int64_t evicted = 0;
  run_locked(
      *this, stream, [](TableImpl& impl) { return entries_to_sweep(impl); },
      [&](TableImpl& impl, const HostBackend&) { evicted = impl.sweep(); });
  return evicted;
}

void Table::assign(const TensorView& ids, const TensorView& rows, Stream stream) {
  stream = for_tensors(stream, {ids, rows});
  run_locked(*this, stream, size_of(ids),
             [&](TableImpl& impl, const HostBackend& backend) { impl.assign(backend, ids, rows, stream); });
}

void Table::clear() {
  with_lock(*this, [](TableImpl& impl) { with_threads(1, [&] { impl.clear(); }); });
}

void Table::save(const std::filesystem::path& folder, bool incremental) {
  tables::save(folder, std::array{this}, {}, incremental);
}

int64_t Table::size() const {
  return with_lock(*this, [](TableImpl& impl) { return impl.size(); });
}

int64_t Table::steps() const {
  return with_lock(*this, [](TableImpl& impl) { return impl.shard().progress.steps; });
}

Stats Table::stats() const {
  return with_lock(*this, [](TableImpl& impl) { return impl.shard().stats(); });
}

DeviceStats Table::device_stats() const {
  return with_lock(
      *this, [](TableImpl& impl) { return impl.device() != nullptr ? impl.device()->tier().stats() : DeviceStats(); });
}

std::string Table::device() const {
  return with_lock(*this, [](TableImpl& impl) { return name_of(impl.where()); });
}

Options Table::options() const {
  return with_lock(*this, [](TableImpl& impl) { return impl.shard().options; });
}

double Table::lr() const {
  return std::visit([](const auto& optimizer) { return optimizer.lr; }, options().optimizer);
}

void Table::set_lr(double lr) {
  change_options(*this,
                 [&](Options& options) { std::visit([&](auto& optimizer) { optimizer.lr = lr; }, options.optimizer); });
}

void Table::set_admit_after(std::optional<int64_t> count) {
  change_options(*this, [&](Options& options) { options.admit_after = count; });
}

}  // namespace plait::tables
