// Each id's gradient. Sorting brings an id's occurrences together, in the order of their positions. One warp then sums
// them, or if they are many, several warps sum a chunk each and one sums the chunks.

#include <cmath>

#include "plait/backend/carving.h"
#include "plait/backend/cuda/kernels/moe/counting_sort.h"
#include "plait/backend/cuda/kernels/tables/rows.h"
#include "plait/backend/cuda/kernels/tables/sort_positions.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

constexpr uint32_t kMinChunkTerms = 64;

struct TermRange {
  uint32_t begin;
  uint32_t end;
};

/// The terms of one id's sum.
struct IdTerms {
  TermRange range;
  bool are_chunks;
};

struct GradientScratch {
  GradientScratch(Carver& carver, int64_t ids, int64_t width) : most_chunks(2 * ids / kMinChunkTerms) {
    for (KeyedPositions& turn : sorting.turns) turn = {carver.take<uint32_t>(ids), carver.take<uint32_t>(ids)};
    sorting.counts = carver.take<uint32_t>(PositionSortScratch::kCounts);
    bags = carver.take<uint32_t>(ids);
    weights = carver.take<float>(ids);
    terms = carver.take<IdTerms>(ids);
    chunks = carver.take<TermRange>(most_chunks);
    chunk_sums = {carver.take<float>(most_chunks * width), width};
  }

  int64_t most_chunks;
  PositionSortScratch sorting;
  uint32_t* bags;  // In sorted order, like the weights.
  float* weights;
  IdTerms* terms;
  TermRange* chunks;
  RowMatrix<float> chunk_sums;
};

/// Describes sorted occurrence j as a term. The first occurrence of each id also describes the id's sum.
struct TermLister {
  PLAIT_DEVICE void operator()(int64_t j) const {
    const uint32_t position = sorted.positions[j];
    const uint32_t leader = sorted.keys[j];
    const auto end_of_bag = [&](int64_t bag) { return batch.starts[bag + 1]; };
    scratch.bags[j] = batch.starts != nullptr ? count_up_to(position, bags - 1, end_of_bag) : position;
    if (args.weights != nullptr) scratch.weights[j] = args.weights[position];
    if (j > 0 && sorted.keys[j - 1] == leader) return;
    const uint32_t k = batch.numbers[leader];
    args.earlier[k] = 0;
    scratch.terms[k] = terms_of({static_cast<uint32_t>(j), end_of_run(j, leader)});
    if (k >= args.out.capacity) return;
    args.out.ids[k] = ids(leader).index();
    args.out.slots[k] = batch.slots[leader];
  }

  /// Most runs are short, so the search starts with small steps.
  PLAIT_DEVICE uint32_t end_of_run(int64_t inside, uint32_t leader) const {
    int64_t step = 1;
    for (; inside + step < count && sorted.keys[inside + step] == leader; step *= 4) inside += step;
    const int64_t unsearched = (inside + step < count ? step : count - inside) - 1;
    return inside + 1 + count_up_to(leader, unsearched, [&](int64_t i) { return sorted.keys[inside + 1 + i]; });
  }

  PLAIT_DEVICE IdTerms terms_of(TermRange run) const {
    const uint32_t length = run.end - run.begin;
    uint32_t chunk = kMinChunkTerms;
    if (length <= chunk) return {run, false};
    while (length / chunk > 4 * chunk) chunk *= 2;
    const uint32_t chunks = (length + chunk - 1) / chunk;
    const uint32_t first = atomic_add(&batch.tally->chunks, chunks);
    for (uint32_t c = 0; c < chunks; ++c)
      scratch.chunks[first + c] = {run.begin + c * chunk, c + 1 < chunks ? run.begin + (c + 1) * chunk : run.end};
    return {{first, first + chunks}, true};
  }

  IdBatch batch;
  SumGradientsArgs args;
  GradientScratch scratch;
  KeyedPositions sorted;
  View ids = batch.ids;
  int64_t count = batch.count();
  int64_t bags = batch.bags();
};

struct EarlierSumFinder {
  PLAIT_DEVICE void operator()(int64_t row) const {
    const int64_t id = args.pending.ids[row];
    for (CellProbe probe(batch.cells, batch.cell_count, hash_of_id(id, batch.salt));;) {
      const uint32_t claimed = *probe.next();
      if (claimed == 0) return;
      if (ids(claimed - 1).index() != id) continue;
      args.earlier[batch.numbers[claimed - 1]] = row + 1;
      return;
    }
  }

  IdBatch batch;
  SumGradientsArgs args;
  View ids = batch.ids;
};

struct ChunkSummer {
  PLAIT_DEVICE void operator()(int64_t c) const {
    if (c >= tally->chunks) return;
    terms.for_sums(scratch.chunks[c].begin, scratch.chunks[c].end,
                   [&](int64_t column, float sum) { table_row(scratch.chunk_sums, c)[column] = sum; });
  }

  const IdTally* tally;
  GradientScratch scratch;
  BagTerms terms;
};

struct IdSummer {
  PLAIT_DEVICE void operator()(int64_t k) const {
    if (k >= batch.tally->listed) return;
    const IdTerms own = scratch.terms[k];
    const uint32_t earlier = args.earlier[k];
    const BagTerms source = own.are_chunks ? chunks : terms;
    source.for_sums(own.range.begin, own.range.end, [&](int64_t column, float sum) {
      const float total = sum * args.scale + (earlier != 0 ? table_row(args.pending.sums, earlier - 1)[column] : 0);
      if (!(fabsf(total) < kInfinity)) batch.tally->has_non_finite_sum = true;
      table_row(args.out.sums, k)[column] = total;
    });
  }

  IdBatch batch;
  SumGradientsArgs args;
  GradientScratch scratch;
  BagTerms terms;
  BagTerms chunks{scratch.chunk_sums, args.width};
};

}  // namespace

int64_t gradient_scratch_bytes(int64_t ids, int64_t width) {
  Carver carver;
  [[maybe_unused]] const GradientScratch measured(carver, ids, width);
  return carver.bytes();
}

void sum_gradients(const IdBatch& batch, const SumGradientsArgs& args) {
  // Without bags, the offsets are wrong or there are no ids.
  if (batch.count() == 0 || batch.bags() == 0) return;
  Carver carver(args.scratch);
  const GradientScratch scratch(carver, batch.count(), args.width);
  const KeyedPositions sorted = sort_positions(batch.leaders, batch.count(), scratch.sorting);
  for_ids(batch.count(), TermLister{batch, args, scratch, sorted});
  for_ids(args.pending_count, EarlierSumFinder{batch, args});
  const BagTerms terms{args.gradients, args.width, scratch.bags, args.weights != nullptr ? scratch.weights : nullptr};
  for_table_rows(scratch.most_chunks, ChunkSummer{batch.tally, scratch, terms});
  for_table_rows(std::min(batch.count(), args.out.capacity), IdSummer{batch, args, scratch, terms});
}

void merge_gradients(const MergeGradientsArgs& args) {
  for_table_rows(args.count, [=] PLAIT_LAMBDA(int64_t k) {
    if (args.dropped != nullptr && args.dropped[k]) return;
    uint32_t row = args.earlier[k] - 1;
    if (args.earlier[k] == 0 && first_row_column() == 0) {
      row = args.pending_count + atomic_add(&args.tally->appended, 1U);
      args.pending.ids[row] = args.staged.ids[k];
      args.pending.slots[row] = args.staged.slots[k];
    }
    copy_table_row(table_row(args.staged.sums, k), args.staged.sums.stride,
                   table_row(args.pending.sums, shuffle(row, 0)));
  });
}

}  // namespace plait::cuda
