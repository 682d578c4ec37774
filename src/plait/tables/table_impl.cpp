#include "plait/tables/table_impl.h"

#include <cmath>

#include "plait/comm/communicator_control.h"
#include "plait/tables/runs.h"
#include "plait/tables/settings.h"
#include "plait/tables/sharding/eviction.h"

namespace plait::tables {

TableImpl& TableImpl::of(const Table& table) {
  require<Error>(table.impl_ != nullptr, "this Table has been moved from");
  return *table.impl_;
}

TableImpl::TableImpl(const Placement& placement)
    : store(placement.storage.store_), ranks(placement.comm), device_name_(placement.device) {
  require<Error>(store != nullptr, "this Storage has been moved from");
  if (placement.comm != nullptr) rank_ = placement.comm->rank();
}

// NOLINTNEXTLINE(bugprone-exception-escape): in the store's own process, locking for cleanup never throws.
TableImpl::~TableImpl() {
  if (!store->process.is_this_one()) {
    [[maybe_unused]] const Shard* abandoned = shard_.release();  // Its file belongs to the parent process.
    [[maybe_unused]] const DeviceTable* unusable = device_.release();
    return;
  }
  const Store::Lock lock(*store, Store::Lock::Purpose::cleanup);
  device_.reset();
  shard_.reset();
}

std::unique_ptr<Shard> TableImpl::make_shard(const Options& options) {
  check_table_options(options);
  NamedDevice where = parse_device(device_name_);
  if (const DeviceTables* kernels = find_device_tables(where.device); kernels != nullptr && !device_) {
    if (ranks.size() > 1 && device_name_ != name_of(where))
      where.gpu = comm::CommunicatorControl(*ranks.comm()).usual_gpu();
    device_ = std::make_unique<DeviceTable>(*this, codec_, where, *kernels);
  }
  store->claim(rank_);
  return std::make_unique<Shard>(*store, options, codec_);
}

void TableImpl::adopt(std::unique_ptr<Shard> shard, int64_t rows) {
  shard_ = std::move(shard);
  rows_of_all_ranks_ = rows;
  if (ranks.size() > 1) router_.emplace(ranks, shard_->options.sharding);
  if (device_) device_->reset();
}

void TableImpl::connect_devices() const {
  if (!device_ || ranks.size() == 1) return;
  const comm::Call nothing{
      .operation = comm::Operation::all_gather, .out = {nullptr, 0, DType::f32}, .in = {nullptr, 0, DType::f32}};
  device_->queue().run({}, [&] { comm::CommunicatorControl(*ranks.comm()).enqueue(nothing).wait(); });
}

void TableImpl::flush_device() const {
  if (device_) device_->flush();
}

ops::Checker TableImpl::checker_of_either_side(std::string_view call, std::initializer_list<TensorView> tensors,
                                               const Stream& stream) const {
  const auto* on_device = std::ranges::find_if_not(tensors, in_host_memory);
  if (device_ && on_device != tensors.end()) return device_->checker(call, *on_device, stream);
  return ops::Checker(call);
}

void TableImpl::plan(std::span<const Key> distinct, CallReport& report) {
  report.counts = router().plan(distinct, codec_);
}

void TableImpl::require_finite(bool gradients_are_finite) const {
  require<NonFiniteGradient>(gradients_are_finite, "accumulate: a gradient of table \"", shard_->options.name,
                             "\" is NaN or infinite");
}

void TableImpl::count_rows(const char* call) {
  rows_of_all_ranks_ = agree(call, [&](CallReport& report) { report.rows = shard_->rows.size(); }).rows;
}

KeyStats TableImpl::collect_stats(DistinctKeys& distinct, bool train, std::span<const int64_t> counts,
                                  std::span<const int64_t> times) {
  counts_.resize(train && shard_->counts() ? distinct.keys().size() : 0);
  times_.resize(train && shard_->evicts<ByTime>() ? distinct.keys().size() : 0);
  if (counts_.empty() && times_.empty()) return {distinct.keys()};
  const DistinctKeys::Groups& groups = distinct.groups();
  for_runs(std::ssize(distinct.keys()), kKeysPerRun, [&](Interval run) {
    for (int64_t k = run.begin; k < run.end; ++k) {
      const std::span<const uint32_t> positions = groups.positions_of(k);
      if (!counts_.empty()) {
        counts_[k] = counts.empty() ? std::ssize(positions) : 0;
        for (size_t j = 0; !counts.empty() && j < positions.size(); ++j) counts_[k] += counts[positions[j]];
      }
      if (!times_.empty()) times_[k] = times[std::ranges::max(positions, {}, [&](uint32_t i) { return times[i]; })];
    }
  });
  return {distinct.keys(), counts_, times_};
}

TableImpl::Arrivals TableImpl::route_lookup(const Lookup& call, FunctionRef<KeyStats()> read_call) {
  KeyStats own;
  const auto read_and_plan = [&](CallReport& report) {
    own = read_call();
    report.time = own.latest_time();
    report.signal = call.found ? 1 : 0;
    plan(own.keys, report);
  };
  const CallReport plans = agree("lookup", read_and_plan, " with train=", call.train,
                                 " and admit_after=", shard_->options.admit_after.value_or(0));
  Arrivals arrived{
      .ids = router().send_ids(plans.counts), .latest_time = plans.time, .anyone_asks_found = plans.signal != 0};
  if (call.train && shard_->counts()) router().send(own.counts, arrived.counts);
  if (call.train && shard_->evicts<ByTime>()) router().send(own.times, arrived.times);
  return arrived;
}

void TableImpl::agree_on_lookup(FunctionRef<int64_t()> prepare) {
  rows_of_all_ranks_ = agree("lookup", [&](CallReport& report) { report.rows = shard_->rows.size() + prepare(); }).rows;
}

void TableImpl::lookup(const HostBackend& backend, const Lookup& call, const Stream& stream) {
  if (device_) return device_->lookup(call, stream);
  const Shard::Access access = call.train ? Shard::Access::train : Shard::Access::read;
  const bool timed = call.train && shard_->evicts<ByTime>();
  DistinctKeys* own = nullptr;
  KeyStats key_stats;
  const auto read_call = [&] {
    const ops::Checker check("lookup");
    pooler_.assign(check, call.bags, shard_->options.padding_id);
    check_lookup(check, call, pooler_.count(), shard_->options.dim, timed);
    const auto times = timed && call.timestamps ? read_integers(check, "timestamps", call.timestamps, copied_times_)
                                                : std::span<const int64_t>();
    own = &deduplicate(pooler_.ids(), /*again=*/call.train);
    return collect_stats(*own, call.train, {}, times);
  };
  const auto record = [&](const DistinctKeys& distinct, int64_t time) {
    store->cancel_prefetch(&distinct);
    shard_->progress.latest_time = std::max(shard_->progress.latest_time, time);
    if (call.train) shard_->record_lookup(backend, key_stats, access);
  };

  if (!routes_lookup(call.train)) {
    key_stats = read_call();
    shard_->prepare_lookup(key_stats, access);
    record(*own, key_stats.latest_time());
    return write_lookup_output(backend, call, *own, shard_->slots());
  }

  const Arrivals arrivals = route_lookup(call, read_call);
  DistinctKeys* arrived = nullptr;
  agree_on_lookup([&] {
    arrived = &deduplicate(arrivals.ids, /*again=*/call.train);
    key_stats = collect_stats(*arrived, call.train, arrivals.counts, arrivals.times);
    return shard_->prepare_lookup(key_stats, access);
  });
  record(*arrived, arrivals.latest_time);
  serve_lookup(backend, call, *own, *arrived, arrivals.anyone_asks_found);
}

void TableImpl::write_lookup_output(const HostBackend& backend, const Lookup& call, const DistinctKeys& distinct,
                                    std::span<const uint32_t> slots) {
  pooler_.pool(backend, distinct, slots, shard_->rows.memory().values(), shard_->options.dim,
               {call.out.floats(), call.out.strides[0]});
  if (!call.found) return;
  std::vector<uint8_t> found(slots.size());
  std::ranges::transform(slots, found.begin(), MemoryTier::holds_row);
  distinct.spread<uint8_t>(found, {0, call.found.size()}, static_cast<uint8_t*>(call.found.data));
}

void TableImpl::serve_lookup(const HostBackend& backend, const Lookup& call, const DistinctKeys& own,
                             const DistinctKeys& arrived, bool anyone_asks_found) {
  const int64_t dim = shard_->options.dim;
  std::vector<uint32_t> slots(arrived.ids().size());
  arrived.spread(shard_->slots(), {0, std::ssize(slots)}, slots.data());
  if (!is_row_sharded()) return write_lookup_output(backend, call, own, slice(slots, router().own_arrivals()));

  const RowMatrix<float> replies = router().replies(dim);
  for_runs(std::ssize(slots), rows_per_run(dim), [&](Interval run) {
    backend.copy_rows({shard_->rows.memory().values(), dim, slice(slots, run), replies.from(run.begin)});
  });
  pooler_.pool(backend, own, router().places(), router().reply_rows(dim), dim,
               {call.out.floats(), call.out.strides[0]});
  if (!anyone_asks_found) return;
  const std::vector<uint8_t> found = router().reply_found(slots);
  if (call.found) own.spread<uint8_t>(found, {0, call.found.size()}, static_cast<uint8_t*>(call.found.data));
}

void TableImpl::prefetch(const TensorView& ids, const Stream& stream) {
  if (device_ && !router_) {
    check_integers(checker_of_either_side("prefetch", {ids}, stream), "ids", ids);
    return device_->prefetch(ids);
  }
  DistinctKeys* distinct = nullptr;
  const CallReport plans = agree("prefetch", [&](CallReport& report) {
    const ops::Checker check = checker_of_either_side("prefetch", {ids}, stream);
    pooler_.assign(ops::Checker("prefetch"), {check.list("ids", ids).view()}, {});
    distinct = &deduplicate(pooler_.ids(), /*again=*/true);
    if (router_) plan(distinct->keys(), report);
  });
  if (router_) {
    const std::span<const int64_t> arrived = router().send_ids(plans.counts);
    if (device_) {
      const auto view =
          TensorView::contiguous(const_cast<int64_t*>(arrived.data()), DType::int64, {std::ssize(arrived)});
      agree("prefetch", [&](CallReport&) { device_->prefetch(view); });
      return;
    }
    distinct = &deduplicate(arrived, /*again=*/true);
  }
  store->prefetch(shard_->rows, distinct, distinct->keys());
}

void TableImpl::accumulate(const HostBackend& backend, const Gradient& call, const Stream& stream) {
  if (device_) return device_->accumulate(call, stream);
  const int64_t dim = shard_->options.dim;
  DistinctKeys* distinct = nullptr;
  RowMatrix<float> own_sums;
  const CallReport plans = agree("accumulate", [&](CallReport& report) {
    const ops::Checker check("accumulate");
    pooler_.assign(check, call.bags, shard_->options.padding_id, call.found);
    const RowMatrix<const float> gradients = read_rows(check, "grads", call.grads, pooler_.count(), dim);
    distinct = &deduplicate(pooler_.ids(), /*again=*/false);
    pooler_.unpool(*distinct, gradients, call.scale, terms_);
    if (!router_) return require_finite(shard_->gradients.stage(distinct->keys(), terms_));
    own_sums = {ensure_capacity<float>(own_rows_, std::ssize(distinct->keys()) * dim), dim};
    require_finite(terms_.sum(backend, dim, own_sums));
    plan(distinct->keys(), report);
  });
  if (router_) {
    const std::span<const int64_t> ids = router().send_ids(plans.counts);
    const RowMatrix<const float> arrived = router().send_rows(backend, own_sums, dim);
    agree("accumulate", [&](CallReport&) {
      distinct = &deduplicate(ids, /*again=*/false);
      pooler_.assign_singles(std::ssize(ids));
      pooler_.unpool(*distinct, arrived, 1, terms_);
      require_finite(shard_->gradients.stage(distinct->keys(), terms_));
    });
  }
  shard_->gradients.commit(distinct->keys(), shard_->record_gradients(distinct->keys()));
}

void TableImpl::step(const HostBackend& backend, float scale) {
  const Options& options = shard_->options;
  const double lr = std::visit([](const auto& optimizer) { return optimizer.lr; }, options.optimizer);
  const bool has_gradient = shard_->progress.has_gradient;
  const auto prepare = [&](CallReport&) {
    require(std::isfinite(scale), "step: scale must be finite, got ", scale);
    require(static_cast<float>(lr) > 0 || !has_gradient || !std::holds_alternative<FTRL>(options.optimizer),
            "step: FTRL divides by lr, which must be above 0");
    device_ ? device_->prepare_step() : shard_->prepare_step();
  };
  agree("step", prepare, " with lr=", lr, ", scale=", scale, has_gradient ? " and a gradient" : " and no gradient");
  const UpdateRule rule = shard_->record_step();
  device_ ? device_->step(rule, scale) : shard_->update_rows(backend, rule, scale);
  const int64_t every = options.evict ? std::visit([](const auto& policy) { return policy.every; }, *options.evict) : 0;
  if (every > 0 && shard_->progress.steps % every == 0) sweep();
}

int64_t TableImpl::sweep() {
  const int64_t before = size();
  agree("sweep",
        [&](CallReport&) { require(shard_->options.evict.has_value(), "sweep: this table has no eviction policy"); });
  const RankGroup holders = is_row_sharded() ? ranks : RankGroup(nullptr);
  if (device_) {
    std::vector<Key> evicted;
    device_->queue().on_host(shard_->rows.index().size(), [&] { tables::sweep(*shard_, holders, &evicted); });
    device_->tier().forget(evicted);
  } else {
    tables::sweep(*shard_, holders, nullptr);
  }
  count_rows("sweep");
  return before - size();
}

void TableImpl::assign(const HostBackend& backend, const TensorView& ids, const TensorView& rows,
                       const Stream& stream) {
  const int64_t dim = shard_->options.dim;
  DistinctKeys* distinct = nullptr;
  RowMatrix<const float> given;
  const auto last_given = [&](int64_t key) { return given[distinct->groups().positions_of(key).back()]; };
  RowMatrix<float> own;
  std::optional<ops::Checker> copies;
  const CallReport plans = agree("assign", [&](CallReport& report) {
    copies = checker_of_either_side("assign", {ids, rows}, stream);
    const ops::Checker check("assign");
    pooler_.assign(check, {copies->list("ids", ids).view()}, {});
    given = read_rows(check, "rows", copies->list("rows", rows).view(), pooler_.count(), dim);
    for (int64_t i = 0; i < pooler_.count(); ++i) {
      check.that(std::all_of(given[i], given[i] + dim, [](float x) { return std::isfinite(x); }),
                 "rows must be finite, but row ", i, " is not");
    }
    distinct = &deduplicate(pooler_.ids(), /*again=*/false);
    if (!router_) return;
    own = {ensure_capacity<float>(own_rows_, std::ssize(distinct->keys()) * dim), dim};
    for (int64_t k = 0; k < std::ssize(distinct->keys()); ++k) std::copy_n(last_given(k), dim, own[k]);
    plan(distinct->keys(), report);
  });
  if (router_) {
    distinct = &deduplicate(router().send_ids(plans.counts), /*again=*/false);
    given = router().send_rows(backend, own, dim);
  }
  const KeyStats key_stats{distinct->keys()};
  const auto prepare = [&](CallReport& report) {
    if (device_) {
      device_->tier().flush();  // The rows keep their optimizer state.
      device_->tier().forget(key_stats.keys);
    }
    report.rows = shard_->rows.size() + shard_->prepare_lookup(key_stats, Shard::Access::assign);
  };
  rows_of_all_ranks_ = agree("assign", prepare).rows;
  shard_->record_lookup(backend, key_stats, Shard::Access::assign);
  for (int64_t k = 0; k < std::ssize(key_stats.keys); ++k) {
    const uint32_t slot = shard_->slots()[k];
    if (MemoryTier::holds_row(slot)) std::copy_n(last_given(k), dim, shard_->rows.memory().values()[slot]);
  }
}

void TableImpl::clear() {
  agree("clear", [](CallReport&) {});
  shard_->clear();
  if (device_) device_->reset();
  rows_of_all_ranks_ = 0;
}

}  // namespace plait::tables
