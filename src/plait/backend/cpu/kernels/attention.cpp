// Attention is a loader of key and value tiles, a modifier of scores, and an accumulator.
//
// Keys are cut into spans at fixed absolute positions. Each span is attended to from scratch, and spans are folded from
// left to right. So a query's result has the same bits whichever rows share its tile and whichever threads take its
// spans, in prefill and in decoding alike.

#include <vector>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/paged_tiles.h"
#include "plait/backend/cpu/kernels/softmax_accumulator.h"
#include "plait/backend/cpu/kernels/tile.h"
#include "plait/core/buffer.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

constexpr int64_t kSpanPages = 8;
constexpr int64_t kSpanTokens = kSpanPages * kPageTokens;
/// A task's tiles reuse each span from the cache.
constexpr int64_t kTilesPerTask = 4;
/// With fewer tasks than this for each thread, threads divide the spans as well.
constexpr int64_t kTasksPerThread = 4;

/// The pieces of `size` that `positions` touch.
Interval covering(Interval positions, int64_t size) { return {positions.begin / size, ceil_div(positions.end, size)}; }

Interval overlap(Interval a, Interval b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

/// The queries of one sequence that read one KV head, as rows: position by position, and within each, head by head.
class QueryRows {
 public:
  QueryRows(const AttentionArgs& args, int64_t index)
      : args_(args),
        sequence_(args.sequences[index / args.pages.heads]),
        kv_head_(index % args.pages.heads),
        group_(args.queries.shape[1] / args.pages.heads) {}

  int64_t count() const { return sequence_.queries * group_; }
  int64_t kv_head() const { return kv_head_; }
  const int32_t* pages() const { return &args_.block_table[sequence_.first_page]; }

  int64_t position(int64_t row) const { return sequence_.length - sequence_.queries + row / group_; }
  int64_t head(int64_t row) const { return kv_head_ * group_ + row % group_; }

  float* in(const TensorView& tensor, int64_t row) const {
    return tensor.floats(sequence_.first_query + row / group_, head(row));
  }

  Interval visible_keys(int64_t row) const {
    const int64_t end = std::max<int64_t>(position(row) + 1, sequence_.bidirectional);
    return {args_.window > 0 ? std::max<int64_t>(end - args_.window, 0) : 0, end};
  }

  Interval visible_keys(Interval rows) const {
    return {visible_keys(rows.begin).begin, visible_keys(rows.end - 1).end};
  }

 private:
  const AttentionArgs& args_;
  BatchedSequence sequence_;
  int64_t kv_head_;
  int64_t group_;
};

// The score modifiers. `scores` are those of `keys`, not yet scaled.

void add_position_bias(float* scores, Interval keys, const AttentionArgs& args, int64_t head, int64_t position) {
  const float* bias = args.position_bias.floats(head);
  const int64_t entries = args.position_bias.shape[1];
  const Floats unscale = splat(1 / args.scale);
  for (int64_t i = 0; i < keys.size(); i += kLanes) {
    // The row's ends are flat, so clamping a whole vector's place clamps each lane's.
    const int64_t entry = std::clamp<int64_t>(entries / 2 + keys.begin + i - position, 0, entries - kLanes);
    store(scores + i, fma(load(bias + entry), unscale, load(scores + i)));
  }
}

void hide_invisible(float* scores, Interval keys, Interval visible) {
  const int64_t begin = std::clamp(visible.begin, keys.begin, keys.end) - keys.begin;
  const int64_t end = std::clamp(visible.end, keys.begin, keys.end) - keys.begin;
  std::fill(scores, scores + begin, -kInfinity);
  std::fill(scores + end, scores + keys.size(), -kInfinity);
}

struct Task {
  int64_t queries;  // An index for QueryRows.
  Interval rows;
  int64_t first_part = 0;  // When threads divide the spans: the number of its first one among all tasks'.
};

thread_local std::vector<Task> task_list;
thread_local Buffer shared_parts;

template <class Stored>
class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : args_(args),
        layout_(args.pages),
        width_(layout_.channel_blocks * kBlock),
        stride_(SoftmaxAccumulator::floats_needed(width_)) {}

  void run() const {
    std::vector<Task>& tasks = task_list;
    tasks.clear();
    int64_t parts = 0;
    bool single_tiles = true;
    for (int64_t index = 0; index < std::ssize(args_.sequences) * args_.pages.heads; ++index) {
      const int64_t rows = QueryRows(args_, index).count();
      single_tiles = single_tiles && rows <= kTileRows;
      for (int64_t row = 0; row < rows; row += kTaskRows) {
        tasks.push_back({index, {row, std::min(rows, row + kTaskRows)}, parts});
        parts += spans(tasks.back()).size();
      }
    }
    const int64_t threads = thread_count();
    const int64_t count = std::ssize(tasks);
    if (single_tiles && threads > 1 && count < kTasksPerThread * threads && parts > count) {
      attend_span_by_span(tasks, parts);
    } else {
      parallel_for(count, [&](int64_t task) { attend(tasks[task]); });
    }
  }

 private:
  using Format = typename PagedTiles<Stored>::Format;
  using Input = typename Format::Input;
  /// A tile that was widened fetches ahead only as much as is stored.
  static constexpr int64_t kWidening = PagedTiles<Stored>::kWidens ? sizeof(float) : 1;
  static constexpr int64_t kTileRows = Format::kMaxRows;
  static constexpr int64_t kTaskRows = kTilesPerTask * kTileRows;
  static constexpr int64_t kMaxStride = SoftmaxAccumulator::floats_needed(KvPages::kMaxHeadDim);
  using TileQueries = std::array<Input, kTileRows * KvPages::kMaxHeadDim / kBlock>;

  Interval spans(const Task& task) const {
    return covering(QueryRows(args_, task.queries).visible_keys(task.rows), kSpanTokens);
  }

  SoftmaxAccumulator accumulator(float* memory, int64_t row) const { return {memory + row * stride_, width_}; }

  void attend(const Task& task) const {
    const QueryRows queries(args_, task.queries);
    const int64_t tiles = ceil_div(task.rows.size(), kTileRows);
    const auto tile_rows = [&](int64_t tile) {
      const Interval rows = share(task.rows.size(), tiles, tile);
      return Interval{task.rows.begin + rows.begin, task.rows.begin + rows.end};
    };
    alignas(kCacheLine) std::array<TileQueries, kTilesPerTask> prepared;
    alignas(kCacheLine) std::array<float, kTaskRows * kMaxStride> totals;
    alignas(kCacheLine) std::array<float, kTileRows * kMaxStride> part;
    const auto total = [&](int64_t row) { return accumulator(totals.data(), row - task.rows.begin); };

    for (int64_t tile = 0; tile < tiles; ++tile) prepare(prepared[tile], queries, tile_rows(tile));
    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) total(row).clear();
    const Interval all_spans = spans(task);
    for (int64_t span = all_spans.begin; span < all_spans.end; ++span) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Interval rows = tile_rows(tile);
        if (!attend_span(queries, rows, prepared[tile], span, part.data())) continue;
        for (int64_t i = 0; i < rows.size(); ++i) total(rows.begin + i).fold(accumulator(part.data(), i));
      }
    }
    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
      total(row).write(queries.in(args_.out, row), args_.pages.head_dim);
    }
  }

  /// The same sums as `attend`, for tasks of one tile each, with every span open to any thread.
  void attend_span_by_span(const std::vector<Task>& tasks, int64_t parts) const {
    float* memory = ensure_capacity<float>(shared_parts, parts * kTileRows * stride_);
    parallel_for(parts, [&](int64_t part) {
      const Task& task = *(std::ranges::upper_bound(tasks, part, {}, &Task::first_part) - 1);
      const QueryRows queries(args_, task.queries);
      alignas(kCacheLine) TileQueries prepared;
      prepare(prepared, queries, task.rows);
      const int64_t span = spans(task).begin + part - task.first_part;
      attend_span(queries, task.rows, prepared, span, memory + part * kTileRows * stride_);
    });
    parallel_for(std::ssize(tasks), [&](int64_t index) {
      const Task& task = tasks[index];
      const int64_t end_part = task.first_part + spans(task).size();
      alignas(kCacheLine) std::array<float, kMaxStride> memory_of_total;
      const SoftmaxAccumulator total = accumulator(memory_of_total.data(), 0);
      for (int64_t row = 0; row < task.rows.size(); ++row) {
        total.clear();
        for (int64_t part = task.first_part; part < end_part; ++part) {
          total.fold(accumulator(memory, part * kTileRows + row));
        }
        total.write(QueryRows(args_, task.queries).in(args_.out, row), args_.pages.head_dim);
      }
    });
  }

  void prepare(TileQueries& prepared, const QueryRows& queries, Interval rows) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      prepare_row<Format>(&prepared[i], rows.size(), queries.in(args_.queries, rows.begin + i), args_.pages.head_dim);
    }
  }

  /// Leaves one accumulator for each row in `part`, unless no row sees any of the span.
  bool attend_span(const QueryRows& queries, Interval rows, const TileQueries& prepared, int64_t span,
                   float* part) const {
    const Interval visible = covering(queries.visible_keys(rows), kPageTokens);
    const Interval pages = overlap(visible, {span * kSpanPages, (span + 1) * kSpanPages});
    if (pages.empty()) return false;
    PagedTiles<Stored> cache(layout_, queries.pages(), args_.layer, queries.kv_head());
    alignas(kCacheLine) std::array<float, kTileRows * kSpanTokens> scores;
    alignas(kCacheLine) std::array<Input, kSpanPages * kTileRows> weights;

    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const auto* keys = cache.keys(page);
      const auto* upcoming = page + 1 < pages.end ? cache.stored_keys(page + 1) : cache.stored_values(pages.begin);
      for (int64_t panel = 0; panel < kPageTokens / kPanel; ++panel) {
        multiply<Format>({.x = prepared.data(),
                          .rows = rows.size(),
                          .weights = keys + panel * layout_.channel_blocks,
                          .blocks = layout_.channel_blocks,
                          .sums = &scores[(page - pages.begin) * kPageTokens + panel * kPanel],
                          .sums_stride = kSpanTokens,
                          .upcoming = upcoming + panel * layout_.channel_blocks,
                          .sharers = kWidening});
      }
    }

    const Interval keys{pages.begin * kPageTokens, pages.end * kPageTokens};
    for (int64_t i = 0; i < rows.size(); ++i) {
      float* row = &scores[i * kSpanTokens];
      const int64_t query = rows.begin + i;
      if (args_.position_bias) add_position_bias(row, keys, args_, queries.head(query), queries.position(query));
      hide_invisible(row, keys, queries.visible_keys(query));
      accumulator(part, i).weigh(row, pages.size(), args_.scale, [&](int64_t page, const DenseInput& dense) {
        Format::prepare(weights[page * rows.size() + i], dense);
      });
    }

    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const auto* values = cache.values(page);
      const auto* upcoming =
          page + 1 < pages.end ? cache.stored_values(page + 1) : cache.stored_keys(std::min(page + 1, visible.end - 1));
      for (int64_t panel = 0; panel < layout_.blocks_each; ++panel) {
        multiply<Format>({.x = &weights[(page - pages.begin) * rows.size()],
                          .rows = rows.size(),
                          .weights = values + panel,
                          .blocks = 1,
                          .sums = part + panel * kPanel,
                          .sums_stride = stride_,
                          .resume = page > pages.begin,
                          .upcoming = upcoming + panel,
                          .sharers = kWidening});
      }
    }
    return true;
  }

  const AttentionArgs& args_;
  PageLayout<Stored> layout_;
  int64_t width_;   // The head's channels, padded to whole blocks.
  int64_t stride_;  // Between accumulators.
};

}  // namespace

void attention(const AttentionArgs& args) {
  visit_page_format(args.pages.dtype, [&]<class Stored>(Stored) { Attention<Stored>(args).run(); });
}

}  // namespace plait::cpu::PLAIT_ISA
