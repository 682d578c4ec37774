#include <cstring>
#include <numeric>

#include "plait/tables/table_impl.h"

namespace plait::tables {
namespace {

/// Fills `all` with every rank's elements, in order of rank. This rank's elements are in place already.
template <class T>
void gather_in_place(const RankGroup& ranks, std::vector<T>& all, std::vector<int64_t> counts, int64_t first,
                     int64_t width) {
  for (int64_t& count : counts) count *= width;
  ranks.comm()->run({.operation = comm::Operation::all_gather,
                     .out = all,
                     .in = std::span(all).subspan(first * width, counts[ranks.rank()]),
                     .out_blocks = {counts}});
}

/// Sorts in place, one cycle of the permutation at a time, since the rows may take most of the memory.
void sort_by_id(Exported& table, int64_t dim) {
  std::vector<std::pair<int64_t, size_t>> sorted(table.ids.size());
  for (size_t i = 0; i < sorted.size(); ++i) sorted[i] = {table.ids[i], i};
  std::ranges::sort(sorted);
  float* rows = table.rows.data();
  for (size_t start = 0; start < sorted.size(); ++start) {
    table.ids[start] = sorted[start].first;
    for (size_t to = start, from = 0; (from = std::exchange(sorted[to].second, to)) != start && from != to; to = from) {
      std::swap_ranges(rows + to * dim, rows + (to + 1) * dim, rows + from * dim);
    }
  }
}

}  // namespace

Exported Table::export_rows() const {
  TableImpl& impl = TableImpl::of(*this);
  const Store::Lock lock(*impl.store);
  Shard& shard = impl.shard();
  const int64_t dim = shard.options.dim;
  const RankGroup ranks = impl.is_row_sharded() ? impl.ranks : RankGroup(nullptr);
  const auto describe = [&] { return concat("export of table \"", shard.options.name, '"'); };
  ranks.agree(describe, [&](CallReport&) { impl.flush_device(); });
  const std::vector<int64_t> counts = ranks.gather(std::vector{shard.rows.size()});
  const int64_t first = std::reduce(counts.begin(), counts.begin() + ranks.rank());
  Exported table;
  ranks.agree(describe, [&](CallReport&) {
    const int64_t bytes = impl.size() * (dim * sizeof(float) + 3 * sizeof(int64_t));
    require<OutOfMemoryError>(bytes < kHugePage || bytes <= host_backend().available_memory(), "export: the ",
                              impl.size(), " rows need ", ByteCount{bytes},
                              ", more than is free. A checkpoint holds them as safetensors");
    table.ids.resize(impl.size());
    table.rows.resize(impl.size() * dim);
    int64_t next = first;
    const auto copy = [&](const RowView& row) {
      table.ids[next] = shard.codec.id(row.key);
      std::memcpy(&table.rows[next * dim], row.values, dim * sizeof(float));
      ++next;
    };
    shard.rows.for_each_row(/*changed_only=*/false, copy);
  });
  if (impl.is_row_sharded()) {
    gather_in_place(ranks, table.ids, counts, first, 1);
    gather_in_place(ranks, table.rows, counts, first, dim);
  }
  sort_by_id(table, dim);
  return table;
}

}  // namespace plait::tables
