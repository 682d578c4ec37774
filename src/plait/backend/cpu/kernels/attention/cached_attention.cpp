// Attention over the engine's pages, which already hold keys and values as tiles.

#include "plait/backend/cpu/kernels/attention/kv_pages.h"
#include "plait/backend/cpu/kernels/attention/score_modifier.h"
#include "plait/backend/cpu/kernels/kernels.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// A `TileLoader` for the KV cache: one head's keys or values, by their page's number within a sequence.
template <class Format>
struct PagedTiles {
  using Block = typename Format::Block;

  /// A freed page is asked for only if it lies between a bidirectional prefix and a window. Its keys are hidden, so the
  /// first page can stand in for it.
  Block* stored_keys(int64_t page) const { return layout.keys(table[table[page] < 0 ? 0 : page], head); }
  Block* stored_values(int64_t page) const { return layout.values(stored_keys(page)); }
  const Block* keys(int64_t page) const {
    if constexpr (PageLayout<Format>::kScaled) {  // They are needed once all of the span's keys have been read.
      const float* scales = layout.key_scales(stored_keys(page));
      for (int i = 0; i < 2 * kPageTokens; i += kCacheLine / sizeof(float)) prefetch_line(scales + i);
    }
    return stored_keys(page);
  }
  const Block* values(int64_t page) const { return stored_values(page); }

  PageLayout<Format> layout;
  const int32_t* table;
  int64_t head;
};

template <class Stored>
class CachedHead {
 public:
  using Args = AttentionArgs;
  using Format = Stored;
  static constexpr int64_t kTilesPerTask = 4;

  CachedHead(const Args& args, const ScoreRules& rules, int64_t index)
      : args_(args),
        sequence_(args.sequences[index / args.pages.heads]),
        kv_head_(index % args.pages.heads),
        group_(args.queries.shape[1] / args.pages.heads),
        tiles_{PageLayout<Format>(args.pages), &args.block_table[sequence_.first_page], kv_head_},
        modifier_(rules, args, index / args.pages.heads) {}

  int64_t rows() const { return sequence_.queries * group_; }

  Interval visible_keys(Interval rows) const { return modifier_.visible_keys(queries(rows)); }

  Interval trim_pages(Interval rows, Interval pages) const {
    return modifier_.trim_pages({head(0), head(0) + group_}, queries(rows), pages);
  }

  void prepare_queries(typename Format::InputBlock* inputs, Interval rows) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      prepare_row<Format>(inputs + i, rows.size(), row_in(args_.queries, rows.begin + i), args_.pages.head_dim);
    }
  }

  PagedTiles<Format> tile_loader(bool /*shared*/) const { return tiles_; }

  template <class Use>
  void compute_weights(int64_t row, float* scores, Interval keys, const SoftmaxAccumulator& accumulator,
                       const Use& use) const {
    const int64_t pages = keys.size() / kPageTokens;
    const auto stored = [&](int64_t page) { return tiles_.stored_keys(keys.begin / kPageTokens + page); };
    for (int64_t page = 0; kScaled && page < pages; ++page) {
      const float* scales = tiles_.layout.key_scales(stored(page));
      float* own = scores + page * kPageTokens;
      unrolled<kPageTokens / kLanes>(
          [&](int i) { store(own + i * kLanes, load(own + i * kLanes) * load(scales + i * kLanes)); });
    }
    const float scale = modifier_.modify(head(row), query(row), scores, keys);
    accumulator.compute_weights(scores, pages, scale, [&](int64_t page, DenseInput weights) {
      if constexpr (kScaled) {
        const float* scales = tiles_.layout.value_scales(stored(page));
        unrolled<kPageTokens / kLanes>([&](int i) { weights[i] *= load(scales + i * kLanes); });
      }
      use(page, weights);
    });
  }

  float sink(int64_t row) const { return modifier_.sink(head(row), query(row)); }

  void write(int64_t row, const SoftmaxAccumulator& total) const {
    float* out = row_in(args_.out, row);
    const int64_t width = args_.pages.head_dim;
    const auto mean = total.mean();
    for (int64_t i = 0; i < width; i += kLanes) store_some(out + i, width - i, mean(i));
  }

 private:
  static constexpr bool kScaled = PageLayout<Format>::kScaled;

  int64_t query(int64_t row) const { return row / group_; }
  Interval queries(Interval rows) const { return {query(rows.begin), query(rows.end - 1) + 1}; }
  int64_t head(int64_t row) const { return kv_head_ * group_ + row % group_; }

  float* row_in(const TensorView& tensor, int64_t row) const {
    return tensor.floats(sequence_.first_query + query(row), head(row));
  }

  const Args& args_;
  BatchedSequence sequence_;
  int64_t kv_head_;
  int64_t group_;
  PagedTiles<Format> tiles_;
  ScoreModifier modifier_;
};

}  // namespace

void attention(const AttentionArgs& args) {
  const auto rules = ScoreRules::of(args);
  visit_page_format(args.pages.dtype, [&]<class Stored>(Stored) {
    const AttentionKernel<CachedHead<Stored>> attention(args, rules, args.pages.head_dim, args.pages.head_dim);
    attention.run(std::ssize(args.sequences) * args.pages.heads);
  });
}

}  // namespace plait::cpu::PLAIT_ISA
