// The largest products of each query with a matrix's rows. Scores are compared while they are still in L1, and only the
// few that beat a query's best so far go any further.

#include <algorithm>
#include <vector>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/matmul/pack_strided.h"
#include "plait/backend/cpu/kernels/matmul/packing.h"
#include "plait/backend/cpu/kernels/matmul/tile.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

constexpr int64_t kTileRows = F32Format::kMaxRows;
/// A band of queries stays in L2 while the items stream past it. With this many, the arithmetic hides that reading.
constexpr int64_t kBandRows = 240;
constexpr int64_t kItemsAtOnce = int64_t{kMaxPanels} * kPanel;

struct ScoredItem {
  float score = -kInfinity;
  int64_t item = -1;

  /// The better one comes first. Ties go to the lower number, so the result does not depend on how work is divided.
  bool operator<(const ScoredItem& other) const {
    return score != other.score ? score > other.score : item < other.item;
  }
};

/// Scores some queries against some panels of items. `best` has a heap for each query, with its worst item first.
class QueryBand {
 public:
  QueryBand(const TopProductsArgs& args, Interval queries, ScoredItem* best)
      : args_(args), panels_(args.items), queries_(queries), best_(best), top_(args.scores.shape[1]) {}

  void scan(Interval panels) const {
    const int64_t tiles = ceil_div(queries_.size(), kTileRows);
    std::array<Interval, kBandRows / kTileRows> all_rows;
    std::vector<F32Format::InputBlock> inputs(queries_.size() * panels_.blocks);
    const MatrixSource source(args_.queries);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Interval rows = all_rows[tile] = share(queries_.size(), tiles, tile);
      prepare_inputs<F32Format>(&inputs[rows.begin * panels_.blocks], source, false, rows + queries_.begin,
                                {0, panels_.blocks});
    }

    for (int64_t first = panels.begin; first < panels.end; first += kMaxPanels) {
      const Interval some{first, std::min(first + kMaxPanels, panels.end)};
      const Interval items = overlap({some.begin * kPanel, some.end * kPanel}, {0, args_.items.outputs});
      std::array<Floats, kItemsAtOnce / kLanes> biases;
      for (int64_t i = 0; i < kItemsAtOnce; i += kLanes)
        biases[i / kLanes] = load_some(args_.biases.data() + items.begin + i, items.size() - i, splat(-kInfinity));
      alignas(kCacheLine) std::array<float, kTileRows * kItemsAtOnce> scores{};
      for (const Interval rows : std::span(all_rows).first(tiles)) {
        score(&inputs[rows.begin * panels_.blocks], rows, some, scores.data());
        for (int64_t i = 0; i < rows.size(); ++i) keep_best(rows.begin + i, &scores[i * kItemsAtOnce], biases, items);
      }
    }
  }

 private:
  void score(const F32Format::InputBlock* inputs, Interval rows, Interval panels, float* scores) const {
    const int64_t at_once = max_panels<F32Format>(rows.size());
    for (int64_t panel = panels.begin; panel < panels.end; panel += at_once) {
      multiply<F32Format>({.x = inputs,
                           .rows = rows.size(),
                           .weights = panels_[panel],
                           .blocks = panels_.blocks,
                           .padding = panels_.blocks * kBlock - args_.items.inputs,
                           .panels = std::min(at_once, panels.end - panel),
                           .panel_stride = panels_.blocks,
                           .sums = scores + (panel - panels.begin) * kPanel,
                           .sums_stride = kItemsAtOnce,
                           .upcoming = panels_[panel + kMaxPanels]});
    }
  }

  void keep_best(int64_t row, const float* scores, const auto& biases, Interval items) const {
    const std::span heap(best_ + row * top_, top_);
    Ints beats{};
    unrolled<kItemsAtOnce / kLanes>([&](int i) { beats |= load(scores + i * kLanes) + biases[i] > heap[0].score; });
    if (!any(beats)) return;
    const int64_t* starts = &args_.excluded_offsets[queries_.begin + row];
    const auto excluded = args_.excluded.subspan(starts[0], starts[1] - starts[0]);
    for (int64_t item = items.begin; item < items.end; ++item) {
      const ScoredItem next{scores[item - items.begin] + args_.biases[item], args_.first_item + item};
      if (!(next.score > heap[0].score) || std::ranges::binary_search(excluded, next.item)) continue;
      std::pop_heap(heap.begin(), heap.end());
      heap.back() = next;
      std::push_heap(heap.begin(), heap.end());
    }
  }

  const TopProductsArgs& args_;
  FloatPanels<F32Format> panels_;
  Interval queries_;
  ScoredItem* best_;
  int64_t top_;
};

}  // namespace

void top_products(const TopProductsArgs& args) {
  const int64_t queries = args.queries.shape[0];
  const int64_t top = args.scores.shape[1];
  if (queries == 0) return;
  const int64_t bands = ceil_div(queries, kBandRows);
  const int64_t panels = ceil_div(args.items.outputs, kPanel);
  // With few queries, threads divide the items too.
  const int64_t parts = bands < 4 * int64_t{thread_count()} ? thread_count() : 1;
  std::vector<ScoredItem> best(parts * queries * top);
  parallel_for(bands * parts, [&](int64_t task) {
    const Interval rows = share(queries, bands, task % bands);
    const int64_t part = task / bands;
    QueryBand(args, rows, &best[(part * queries + rows.begin) * top]).scan(share(panels, parts, part));
  });
  parallel_for(bands, [&](int64_t band) {
    const Interval rows = share(queries, bands, band);
    std::vector<ScoredItem> all(parts * top);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t part = 0; part < parts; ++part)
        std::copy_n(&best[(part * queries + row) * top], top, &all[part * top]);
      std::sort(all.begin(), all.end());
      for (int64_t i = 0; i < top; ++i) {
        args.scores.floats(row)[i] = all[i].score;
        *reinterpret_cast<int64_t*>(args.numbers.address(row, i)) = all[i].item;
      }
    }
  });
}

}  // namespace plait::cpu::PLAIT_ISA
