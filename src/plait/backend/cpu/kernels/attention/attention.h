#pragma once

// Attention is a loader of key and value tiles, a modifier of scores, and an accumulator.
//
// Keys are cut into spans at fixed absolute positions. Each span is attended to from scratch, and spans are folded from
// left to right. So a query's result has the same bits whichever rows share its tile and whichever threads take its
// spans, in prefill and in decoding alike.

#include <concepts>
#include <vector>

#include "plait/backend/cpu/kernels/attention/non_finite.h"
#include "plait/backend/cpu/kernels/attention/softmax_accumulator.h"
#include "plait/backend/cpu/kernels/matmul/tile.h"
#include "plait/backend/score_rules.h"
#include "plait/core/buffer.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {

using ScoreRules = ScoreRulesFor<TensorView>;

constexpr int64_t kSpanPages = 8;
constexpr int64_t kSpanTokens = kSpanPages * kPageTokens;

/// The indices of the chunks of `size` positions that overlap `positions`.
inline Interval covering(Interval positions, int64_t size) {
  return positions.empty() ? Interval{} : Interval{positions.begin / size, ceil_div(positions.end, size)};
}

inline Interval pages_of_span(int64_t span) { return {span * kSpanPages, (span + 1) * kSpanPages}; }
inline Interval keys_of(Interval pages) { return {pages.begin * kPageTokens, pages.end * kPageTokens}; }

/// scores[row][key] = x[row]·keys[key] for one page of keys with `width` channels. Past the first `seen` keys, a score
/// may be 0 instead.
template <class Format>
void score_page(const typename Format::InputBlock* x, int64_t rows, const typename Format::Block* keys, int64_t width,
                float* scores, const void* upcoming, int64_t seen = kPageTokens) {
  const int64_t blocks = ceil_div(width, kBlock);
  for (int64_t panel = 0; panel < kPageTokens / kPanel; ++panel) {
    multiply<Format>({.x = x,
                      .rows = rows,
                      .weights = keys + panel * blocks,
                      .blocks = panel * kPanel < seen ? blocks : 0,
                      .padding = blocks * kBlock - width,
                      .sums = scores + panel * kPanel,
                      .sums_stride = kSpanTokens,
                      .upcoming = static_cast<const char*>(upcoming) + panel * blocks * sizeof *keys});
  }
}

/// Supplies one head's keys and values a page at a time, packed as panels of `Format`.
template <class Loader, class Format>
concept TileLoader = requires(Loader loader, int64_t page) {
  // The packed page, which is valid until the next call.
  { loader.keys(page) } -> std::same_as<const typename Format::Block*>;
  { loader.values(page) } -> std::same_as<const typename Format::Block*>;
  // Where the page is stored, for prefetching.
  { loader.stored_keys(page) } -> std::convertible_to<const void*>;
  { loader.stored_values(page) } -> std::convertible_to<const void*>;
};

/// The queries of one sequence that read one KV head, as rows ordered by position and then by query head. A head is
/// constructed from the call's `Args` and score rules, and its index among the call's heads.
template <class Head>
concept AttentionHead =
    std::constructible_from<Head, const typename Head::Args&, const ScoreRules&, int64_t> &&
    requires(const Head head, int64_t row, Interval rows, Interval pages, Interval keys, bool shared, float* scores,
             typename Head::Format::InputBlock* inputs, const SoftmaxAccumulator& accumulator,
             void (&use_weights)(int64_t page, const DenseInput& weights)) {
      // The format in which tiles are multiplied.
      typename Head::Format;
      // How many tiles of rows reuse each loaded span.
      requires Head::kTilesPerTask > 0;
      { head.rows() } -> std::same_as<int64_t>;
      // An interval that holds every key that `rows` see.
      { head.visible_keys(rows) } -> std::same_as<Interval>;
      // `pages`, without those at either end that `rows` do not see.
      { head.trim_pages(rows, pages) } -> std::same_as<Interval>;
      // Writes the queries of `rows` as a tile's inputs.
      head.prepare_queries(inputs, rows);
      // `shared` says that several tiles will read each page.
      { head.tile_loader(shared) } -> TileLoader<typename Head::Format>;
      // Modifies a row's scores and gives them to the accumulator, which passes each page's weights to `use_weights`.
      head.compute_weights(row, scores, keys, accumulator, use_weights);
      // The score of a row's sink, or -inf.
      { head.sink(row) } -> std::same_as<float>;
      // Writes a row's result.
      head.write(row, accumulator);
    };

/// A head whose hidden values may hold NaN or infinity. `sign_of_weight` takes a modified score, and is 0 for a hidden
/// key.
template <class Head>
concept MayHideNonFinite = requires(const Head head, float score) {
  { head.sign_of_weight(score) } -> std::same_as<float>;
};

template <AttentionHead Head>
class AttentionKernel {
 public:
  AttentionKernel(const typename Head::Args& args, const ScoreRules& rules, int64_t key_width, int64_t value_width)
      : args_(args),
        rules_(rules),
        key_width_(key_width),
        key_blocks_(ceil_div(key_width, kBlock)),
        width_(round_up(value_width, kPanel)),
        stride_(SoftmaxAccumulator::floats_needed(width_)) {}

  void run(int64_t heads) const {
    // With fewer tasks than this for each thread, threads divide the spans as well.
    constexpr int64_t kTasksPerThread = 4;
    static thread_local std::vector<AttentionTask> task_list;
    std::vector<AttentionTask>& tasks = task_list;
    tasks.clear();
    int64_t parts = 0;
    bool single_tiles = true;
    for (int64_t index = 0; index < heads; ++index) {
      const Head head(args_, rules_, index);
      single_tiles = single_tiles && head.rows() <= kTileRows;
      for (int64_t row = 0; row < head.rows(); row += kTaskRows) {
        const Interval rows{row, std::min(head.rows(), row + kTaskRows)};
        tasks.push_back({index, rows, covering(head.visible_keys(rows), kSpanTokens), parts});
        parts += tasks.back().spans.size();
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
  using Format = typename Head::Format;
  using InputBlock = typename Format::InputBlock;
  static constexpr int64_t kTileRows = Format::kMaxRows;
  static constexpr int64_t kTaskRows = Head::kTilesPerTask * kTileRows;

  struct AttentionTask {
    int64_t head;
    Interval rows;
    Interval spans;
    // When threads divide the spans: the index of this task's first span among the spans of all tasks.
    int64_t first_part = 0;
  };

  /// This thread's memory for a task.
  struct TaskMemory {
    InputBlock* queries;
    float* totals;
    float* part;
  };

  TaskMemory task_memory() const {
    static thread_local Buffer queries;
    static thread_local Buffer sums;
    float* totals = ensure_capacity<float>(sums, (kTaskRows + kTileRows) * stride_);
    return {ensure_capacity<InputBlock>(queries, kTaskRows * key_blocks_), totals, totals + kTaskRows * stride_};
  }

  SoftmaxAccumulator accumulator(float* memory, int64_t row) const { return {memory + row * stride_, width_}; }

  void attend(const AttentionTask& task) const {
    const Head head(args_, rules_, task.head);
    const int64_t tiles = ceil_div(task.rows.size(), kTileRows);
    const auto tile_rows = [&](int64_t tile) { return share(task.rows.size(), tiles, tile) + task.rows.begin; };
    const TaskMemory memory = task_memory();
    const auto queries = [&](Interval rows) { return memory.queries + (rows.begin - task.rows.begin) * key_blocks_; };
    const auto total = [&](int64_t row) { return accumulator(memory.totals, row - task.rows.begin); };

    for (int64_t tile = 0; tile < tiles; ++tile) head.prepare_queries(queries(tile_rows(tile)), tile_rows(tile));
    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) total(row).start(head.sink(row));
    auto loader = head.tile_loader(tiles > 1);
    for (int64_t span = task.spans.begin; span < task.spans.end; ++span) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Interval rows = tile_rows(tile);
        if constexpr (requires { head.prefetch_results(rows); }) {
          if (span + 1 == task.spans.end) head.prefetch_results(rows);
        }
        if (!attend_span(head, loader, rows, queries(rows), span, memory.part)) continue;
        for (int64_t i = 0; i < rows.size(); ++i) total(rows.begin + i).fold(accumulator(memory.part, i));
      }
    }
    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) head.write(row, total(row));
  }

  /// Computes the same sums as `attend`, for tasks of one tile each, but lets any thread take any span.
  void attend_span_by_span(const std::vector<AttentionTask>& tasks, int64_t parts) const {
    static thread_local Buffer shared_parts;
    float* memory = ensure_capacity<float>(shared_parts, parts * kTileRows * stride_);
    parallel_for(parts, [&](int64_t part) {
      const AttentionTask& task = *(std::ranges::upper_bound(tasks, part, {}, &AttentionTask::first_part) - 1);
      const Head head(args_, rules_, task.head);
      InputBlock* queries = task_memory().queries;
      head.prepare_queries(queries, task.rows);
      auto loader = head.tile_loader(false);
      float* own = memory + part * kTileRows * stride_;
      if (attend_span(head, loader, task.rows, queries, task.spans.begin + part - task.first_part, own)) return;
      for (int64_t row = 0; row < task.rows.size(); ++row) accumulator(own, row).start();
    });
    parallel_for(std::ssize(tasks), [&](int64_t index) {
      const AttentionTask& task = tasks[index];
      const Head head(args_, rules_, task.head);
      const SoftmaxAccumulator total = accumulator(task_memory().totals, 0);
      for (int64_t row = 0; row < task.rows.size(); ++row) {
        total.start(head.sink(row));
        for (int64_t part = task.first_part; part < task.first_part + task.spans.size(); ++part) {
          total.fold(accumulator(memory, part * kTileRows + row));
        }
        head.write(row, total);
      }
    });
  }

  /// Writes one accumulator for each row to `part`. Returns false, and writes nothing, if no row sees any of the span.
  bool attend_span(const Head& head, auto& loader, Interval rows, const InputBlock* queries, int64_t span,
                   float* part) const {
    const Interval visible_keys = head.visible_keys(rows);
    const Interval visible = covering(visible_keys, kPageTokens);
    const Interval pages = head.trim_pages(rows, overlap(visible, pages_of_span(span)));
    if (pages.empty()) return false;
    alignas(kCacheLine) std::array<float, kTileRows * kSpanTokens> scores;
    alignas(kCacheLine) std::array<InputBlock, kSpanPages * kTileRows> weights;

    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const auto* keys = loader.keys(page);
      const void* upcoming = page + 1 < pages.end ? loader.stored_keys(page + 1) : loader.stored_values(pages.begin);
      score_page<Format>(queries, rows.size(), keys, key_width_, &scores[(page - pages.begin) * kPageTokens], upcoming,
                         visible_keys.end - page * kPageTokens);
    }

    for (int64_t i = 0; i < rows.size(); ++i) {
      head.compute_weights(
          rows.begin + i, &scores[i * kSpanTokens], keys_of(pages), accumulator(part, i),
          [&](int64_t page, const DenseInput& dense) { Format::prepare(weights[page * rows.size() + i], dense); });
    }

    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const auto* values = loader.values(page);
      const auto* upcoming = page + 1 < pages.end ? loader.stored_values(page + 1)
                                                  : loader.stored_keys(std::min(page + 1, visible.end - 1));
      for (int64_t panel = 0; panel < width_ / kPanel; ++panel) {
        multiply<Format>({.x = &weights[(page - pages.begin) * rows.size()],
                          .rows = rows.size(),
                          .weights = values + panel,
                          .blocks = 1,
                          .sums = part + panel * kPanel,
                          .sums_stride = stride_,
                          .resume = page > pages.begin,
                          .upcoming = upcoming + panel});
      }
    }
    if constexpr (MayHideNonFinite<Head>) {
      // A NaN or infinite value reaches the sums of every row, so checking the first row is enough.
      if (!all_finite<F32Format>(part, width_))
        sum_seen_values(head, loader, rows.size(), pages, scores.data(), weights.data(), part);
    }
    return true;
  }

  /// Sums a span's values again, in the same order, and gives NaN and infinity only to the rows that see them.
  [[gnu::noinline]] void sum_seen_values(const Head& head, auto& loader, int64_t rows, Interval pages,
                                         const float* scores, const InputBlock* weights, float* part) const {
    for (int64_t row = 0; row < rows; ++row) std::fill_n(part + row * stride_, width_, 0.0F);
    for (int64_t page = pages.begin; page < pages.end; ++page, scores += kPageTokens, weights += rows) {
      const auto* values = loader.values(page);
      for (int64_t panel = 0; panel < width_ / kPanel; ++panel) {
        float* sums = part + panel * kPanel;
        typename Format::Block finite = values[panel];
        take_all_non_finite<Format>(finite, [&](int key, int channel, float value) {
          for (int64_t row = 0; row < rows; ++row) {
            const float sign = head.sign_of_weight(scores[row * kSpanTokens + key]);
            if (sign != 0) sums[row * stride_ + channel] += sign * value;
          }
        });
        multiply<Format>({.x = weights,
                          .rows = rows,
                          .weights = &finite,
                          .blocks = 1,
                          .sums = sums,
                          .sums_stride = stride_,
                          .resume = true,
                          .upcoming = &finite});
      }
    }
  }

  const typename Head::Args& args_;
  const ScoreRules& rules_;
  int64_t key_width_;
  int64_t key_blocks_;
  int64_t width_;   // A value's channels, padded to whole panels.
  int64_t stride_;  // The floats from one accumulator to the next.
};

}  // namespace plait::cpu::PLAIT_ISA
