// Attention's gradients, from a block of queries against a span of keys at a time:
//
//   P = exp(S - lse)     dS = P∘((dO·Vᵀ)∘Z - Δ)     dQ += dS·K     dKᵀ += Qᵀ·dS     dVᵀ += dOᵀ·(P∘Z)
//
// With a softcap, dS is multiplied by the cap's derivative before it meets K and Q. A sink has a value of zero, so its
// gradient is -Σ exp(sink - lse)·Δ.
//
// dK and dV are summed transposed, since dS and P can then be packed into panels without being transposed.
//
// HSTU's gradients differ only in how P and dS come from S and dO·Vᵀ.
//
// Each sum is computed by one task, in a fixed order. A task with a whole head computes dQ, dK and dV. When there are
// too few heads for the threads, some tasks compute spans of dK and dV and others blocks of dQ, which recomputes dS but
// gives the same bits.

#include <vector>

#include "plait/backend/cpu/kernels/attention/dropout.h"
#include "plait/backend/cpu/kernels/attention/hstu_rules.h"
#include "plait/backend/cpu/kernels/attention/lse_remainders.h"
#include "plait/backend/cpu/kernels/attention/score_modifier.h"
#include "plait/backend/cpu/kernels/attention/strided_sources.h"
#include "plait/backend/cpu/kernels/kernels.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

constexpr int64_t kQueryBlocks = 3;
constexpr int64_t kQueries = kQueryBlocks * kBlock;

/// The heads, queries and spans of keys that a task covers, and which gradients it computes for them. Queries start at
/// a multiple of `kQueries`.
struct BackwardTask {
  int64_t batch = 0;
  Interval heads;  // Query heads that share one KV head.
  Interval queries;
  Interval spans;
  bool dq = false;
  bool dkv = false;
  bool dbias = false;
  RelativeBiasSums* relative = nullptr;
};

/// What all tasks of one call share.
struct BackwardCall {
  const StridedAttentionArgs& args;
  const ops::AttentionGradients& gradients;
  ScoreRules rules = ScoreRules::of(args);
  LseRemainders remainders{args, rules};

  /// An element of a tensor shaped as lse.
  float at_query(const TensorView& tensor, int64_t batch, int64_t head, int64_t query) const {
    return *reinterpret_cast<const float*>(tensor.address(batch, head, args.sequences[batch].queries.begin + query));
  }

  /// Some queries' rows of a tensor shaped as q or out.
  GatheredRows rows_of(const ops::Quantized& tensor, int64_t batch, int64_t head, Interval queries) const {
    GatheredRows rows(tensor);
    const int64_t first = args.sequences[batch].queries.begin + queries.begin;
    if (!queries.empty()) rows.add(tensor, batch, first, head, queries.size());
    return rows;
  }
};

/// Δ = dO·out - dlse, as [head][query]. The sum has the order of dO·v, so that the two cancel exactly where one key has
/// all the weight.
std::vector<float> compute_deltas(const BackwardCall& call, const BackwardTask& task) {
  const ops::Quantized out(call.args.call.out);
  const ops::Quantized dout(call.gradients.dout);
  const TensorView& dlse = call.gradients.dlse;
  std::vector<float> deltas;
  std::array<PageBuffer, 2> copies;
  for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
    for (int64_t first = task.queries.begin; first < task.queries.end; first += kLanes) {
      const Interval queries = overlap({first, first + kLanes}, task.queries);
      const Interval later = overlap(queries + kLanes, task.queries);
      GatheredRows outs = call.rows_of(out, task.batch, head, queries);
      GatheredRows douts = call.rows_of(dout, task.batch, head, queries);
      outs.gather(copies[0].data(), call.rows_of(out, task.batch, head, later));
      douts.gather(copies[1].data(), call.rows_of(dout, task.batch, head, later));
      Floats sums{};
      for (int64_t channel = 0; channel < outs.width; channel += kBlock) {
        Columns columns;
        read_across(outs, {0, channel}, [&](int k, Floats column) { columns[k] = column; });
        read_across(douts, {0, channel}, [&](int k, Floats column) { sums = fma(columns[k], column, sums); });
      }
      for (int64_t i = 0; i < queries.size(); ++i)
        deltas.push_back(sums[i] - (dlse ? call.at_query(dlse, task.batch, head, first + i) : 0));
    }
  }
  return deltas;
}

thread_local Buffer backward_memory;

template <class Format>
class AttentionBackward {
 public:
  AttentionBackward(const BackwardCall& shared, const BackwardTask& task)
      : shared_(shared),
        args_(shared.args),
        call_(args_.call),
        gradients_(shared.gradients),
        dout_(gradients_.dout),
        task_(task),
        sequence_(args_.sequences[task.batch]),
        modifier_(shared.rules, args_, task.batch),
        kv_head_(task.heads.begin / (call_.q.values.shape[2] / call_.k.values.shape[2])),
        key_width_(round_up(call_.k.values.width(), kBlock)),
        value_width_(round_up(call_.v.values.width(), kBlock)),
        dq_(task.dq ? task.heads.size() * task.queries.size() * key_width_ : 0) {
    const auto lay_out = [&](std::byte* memory) {
      int64_t bytes = 0;
      const auto take = [&]<class T>(T*& part, int64_t count) {
        if (memory != nullptr) part = reinterpret_cast<T*>(memory + bytes);
        bytes += count * int64_t{sizeof(T)};
      };
      take(keys_, kSpanPages * key_width_ / kPanel);
      take(keys_by_channel_, kSpanPages * key_width_ / kPanel);
      take(values_, kSpanPages * value_width_ / kPanel);
      take(weights_, kSpanTokens / kPanel * kQueryBlocks);
      take(dscores_, kSpanTokens / kPanel * kQueryBlocks);
      take(dk_, key_width_ * kSpanTokens);
      take(dv_, value_width_ * kSpanTokens);
      return bytes;
    };
    lay_out(ensure_capacity<std::byte>(backward_memory, lay_out(nullptr)));
  }

  void run() {
    if (args_.hstu == nullptr) deltas_ = compute_deltas(shared_, task_);
    for (int64_t span = task_.spans.begin; span < task_.spans.end; ++span) {
      first_page_ = span * kSpanPages;
      const Interval pages = visible_pages(task_.heads, task_.queries);
      pack_span(pages);
      if (task_.dkv) {
        const int64_t keys = std::min(kSpanTokens, round_up(sequence_.keys.size(), kPageTokens) - span * kSpanTokens);
        std::fill_n(dk_, call_.k.values.width() * keys, 0.0F);
        std::fill_n(dv_, call_.v.values.width() * keys, 0.0F);
      }
      for (int64_t head = task_.heads.begin; head < task_.heads.end && !pages.empty(); ++head) {
        for (int64_t first = task_.queries.begin; first < task_.queries.end; first += kQueries) {
          visit_block(head, {first, std::min(first + kQueries, task_.queries.end)});
        }
      }
      if (task_.dkv) {
        write_transposed(dk_, args_.scale, gradients_.dk);
        write_transposed(dv_, 1, gradients_.dv);
      }
    }
    if (task_.dq) write_dq();
  }

 private:
  using Block = typename Format::Block;
  using InputBlock = typename Format::InputBlock;
  /// An even number, since rows are packed into panels two at a time.
  static constexpr int64_t kTileRows = Format::kMaxRows / 2 * 2;
  static constexpr int64_t kMaxBlocks = ops::Attention::kMaxHeadDim / kBlock;
  using ScoreTile = std::array<std::array<float, kSpanTokens>, kTileRows>;

  int64_t place(int64_t query) const { return sequence_.queries.begin + query; }
  int64_t row_index(int64_t head, int64_t query) const {
    return (head - task_.heads.begin) * task_.queries.size() + query - task_.queries.begin;
  }

  Interval visible_pages(Interval heads, Interval queries) const {
    const Interval pages = covering(modifier_.visible_keys(queries), kPageTokens);
    return modifier_.trim_pages(heads, queries, overlap(pages, {first_page_, first_page_ + kSpanPages}));
  }

  GatheredRows rows_of(const ops::Quantized& tensor, int64_t head, Interval queries) const {
    return shared_.rows_of(tensor, task_.batch, head, queries);
  }

  void pack_span(Interval pages) {
    const KvSource keys(args_, KvSource::Operand::keys, task_.batch, kv_head_);
    const KvSource values(args_, KvSource::Operand::values, task_.batch, kv_head_);
    const auto nothing = [](int64_t, int64_t) {};
    PageBuffer copy;
    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const int64_t slot = page - first_page_;
      GatheredRows rows = keys.page(page);
      rows.gather(copy.data(), keys.page(page + 1));
      pack_by_position<Format>(keys_ + slot * key_width_ / kPanel, rows, nothing);
      if (task_.dq) {
        pack_by_channel<Format>(keys_by_channel_ + slot, kSpanPages, rows, nothing);
        // A query that sees a key that is not finite gets its NaN through dS.
        for (int64_t panel = 0; panel < key_width_ / kPanel; ++panel)
          take_all_non_finite<Format>(keys_by_channel_[panel * kSpanPages + slot], [](int, int, float) {});
      }
      rows = values.page(page);
      rows.gather(copy.data(), values.page(page + 1));
      pack_by_position<Format>(values_ + slot * value_width_ / kPanel, rows, nothing);
    }
  }

  void visit_block(int64_t head, Interval queries) {
    const Interval pages = visible_pages({head, head + 1}, queries);
    if (pages.empty()) return;
    const int64_t padded = round_up(queries.size(), kBlock);
    for (int64_t row = 0; row < padded; row += kTileRows) {
      const Interval tile = overlap(Interval{row, row + kTileRows} + queries.begin, queries);
      const Interval later = overlap(tile + kTileRows, task_.queries);
      rows_of(call_.q, head, later).prefetch();
      rows_of(dout_, head, later).prefetch();
      alignas(kCacheLine) ScoreTile weights;
      alignas(kCacheLine) ScoreTile dscores;
      const Interval seen = tile.empty() ? Interval{} : visible_pages({head, head + 1}, tile);
      if (!seen.empty()) visit_tile(head, tile, seen, weights, dscores);
      if (!task_.dkv) continue;
      const Interval rows{row, std::min(row + kTileRows, padded)};
      put_in_panels(weights_, rows, pages, weights, tile.size(), seen);
      put_in_panels(dscores_, rows, pages, dscores, tile.size(), seen);
    }
    if (!task_.dkv) return;
    add_transposed(dk_, call_.q, head, queries, dscores_, pages);
    add_transposed(dv_, dout_, head, queries, weights_, pages);
  }

  /// Leaves P∘Z in `weights` and dS in `dscores`, from the first key of `pages`, and adds to dQ and dbias.
  void visit_tile(int64_t head, Interval queries, Interval pages, ScoreTile& weights, ScoreTile& dscores) {
    const int64_t rows = queries.size();
    const auto score = [&](const ops::Quantized& tensor, const Block* panels, int64_t width, ScoreTile& scores) {
      alignas(kCacheLine) std::array<InputBlock, kTileRows * kMaxBlocks> inputs;
      prepare_tile<Format>(inputs.data(), rows, rows_of(tensor, head, queries));
      for (int64_t page = pages.begin; page < pages.end; ++page) {
        const Block* own = panels + (page - first_page_) * width / kPanel;
        score_page<Format>(inputs.data(), rows, own, width, &scores[0][(page - pages.begin) * kPageTokens], own);
      }
    };
    score(call_.q, keys_, key_width_, weights);
    score(dout_, values_, value_width_, dscores);

    alignas(kCacheLine) std::array<InputBlock, kSpanPages * kTileRows> inputs;
    for (int64_t i = 0; i < rows; ++i) {
      differentiate(head, queries.begin + i, keys_of(pages), weights[i].data(), dscores[i].data());
      if (task_.dq) prepare_row<Format>(&inputs[i], rows, dscores[i].data(), pages.size() * kPageTokens);
      if (task_.dbias) add_to_dbias(head, queries.begin + i, keys_of(pages), dscores[i].data());
    }
    for (int64_t panel = 0; task_.dq && panel < key_width_ / kPanel; ++panel) {
      const Block* keys = keys_by_channel_ + panel * kSpanPages + pages.begin - first_page_;
      multiply<Format>({.x = inputs.data(),
                        .rows = rows,
                        .weights = keys,
                        .blocks = pages.size(),
                        .sums = &dq_[row_index(head, queries.begin) * key_width_ + panel * kPanel],
                        .sums_stride = key_width_,
                        .resume = true,
                        .upcoming = keys});
    }
  }

  /// Turns q·k into P∘Z, and dO·v into dS, in place.
  void differentiate(int64_t head, int64_t query, Interval keys, float* weights, float* dscores) const {
    if (args_.hstu != nullptr)
      return HstuRow(args_, task_.batch, head, query, keys).differentiate(weights, dscores, task_.relative);
    // The bias is added after the cap, so its gradient does not pass through the cap.
    const bool through_cap = call_.softcap != 0 && !task_.dbias;
    alignas(kCacheLine) std::array<float, kSpanTokens> cap_slopes;
    const float scale = modifier_.modify(head, query, weights, keys, through_cap ? cap_slopes.data() : nullptr);
    const float lse = shared_.at_query(call_.lse, task_.batch, head, query);
    const float remainder = shared_.remainders.at(task_.batch, head, query);
    const float delta = deltas_[row_index(head, query)];
    const auto each_vector = [&](const auto& factors) {
      for (int64_t i = 0; i < keys.size(); i += kLanes) {
        const Floats score = load(weights + i);
        const Floats weight = exp_nonpositive(score * scale - lse - remainder);
        const Floats kept = factors(keys.begin + i);
        const Ints hidden = score == -kInfinity;
        store(weights + i, hidden ? Floats{} : weight * kept);
        store(dscores + i, hidden ? Floats{} : weight * (load(dscores + i) * kept - delta));
      }
    };
    if (lse == -kInfinity) {
      std::fill_n(weights, keys.size(), 0.0F);
      std::fill_n(dscores, keys.size(), 0.0F);
    } else if (Dropout::applies(call_)) {
      each_vector([dropout = Dropout(call_, task_.batch, head, query)](int64_t key) { return dropout.factors(key); });
    } else {
      each_vector([](int64_t) { return splat(1.0F); });
    }
    for (int64_t i = 0; through_cap && i < keys.size(); i += kLanes) {
      // A hidden key's slope may be NaN.
      const Floats dscore = load(dscores + i);
      store(dscores + i, dscore == 0.0F ? dscore : dscore * load(&cap_slopes[i]));
    }
  }

  void add_to_dbias(int64_t head, int64_t query, Interval keys, const float* dscores) const {
    const StridedRow dbias = modifier_.live_part(gradients_.dbias, head, query);
    for (int64_t i = 0; i < keys.size(); i += kLanes) {
      const Floats term = load(dscores + i) * shared_.rules.bias_scale;
      if (dbias.stride == 0) {
        *reinterpret_cast<float*>(dbias.data) += sum_lanes(term);
      } else {
        dbias.store(keys.begin + i, dbias.load(keys.begin + i) + term);
      }
    }
  }

  /// Writes `rows` of the block's panels over `pages`: a tile's first `count` rows over `seen`, and zeros around them.
  void put_in_panels(Block* panels, Interval rows, Interval pages, const ScoreTile& tile, int64_t count,
                     Interval seen) const {
    const Interval keys = keys_of(pages);
    const Interval seen_keys = keys_of(seen);
    for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
      const int64_t half = (key - first_page_ * kPageTokens) / kLanes;
      const int64_t live = seen_keys.begin <= key && key < seen_keys.end ? count : 0;
      const auto value = [&](int64_t i) { return i < live ? load(&tile[i][key - seen_keys.begin]) : Floats{}; };
      for (size_t row = rows.begin; std::cmp_less(row, rows.end); row += 2) {
        Format::encode_two(panels[half / 2 * kQueryBlocks + row / kBlock], row % kBlock, half % 2,
                           value(row - rows.begin), value(row + 1 - rows.begin));
      }
    }
  }

  /// sums[channel][key] += Σ tensor[query][channel]·panels[query][key]
  void add_transposed(float* sums, const ops::Quantized& tensor, int64_t head, Interval queries, const Block* panels,
                      Interval pages) const {
    const int64_t blocks = ceil_div(queries.size(), kBlock);
    const int64_t width = tensor.values.width();
    const int64_t tiles = ceil_div(width, Format::kMaxRows);
    const MatrixSource source(
        tensor.values[task_.batch].transposed()[head].slice(0, place(queries.begin), queries.size()));
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Interval channels = share(width, tiles, tile);
      alignas(kCacheLine) std::array<InputBlock, kQueryBlocks * Format::kMaxRows> inputs;
      prepare_inputs<Format>(inputs.data(), source, /*transposed=*/true, channels, {0, blocks});
      const Interval keys = keys_of(pages + -first_page_);
      if (!all_finite<Format>(inputs.data(), blocks * channels.size()))
        add_non_finite(sums, width, channels, inputs.data(), queries.size(), panels, keys);
      for (int64_t key = keys.begin; key < keys.end; key += kPanel) {
        const Block* panel = panels + key / kPanel * kQueryBlocks;
        multiply<Format>({.x = inputs.data(),
                          .rows = channels.size(),
                          .weights = panel,
                          .blocks = blocks,
                          .sums = sums + (key * width + channels.begin * kPanel),
                          .sums_stride = kPanel,
                          .resume = true,
                          .upcoming = panel});
      }
    }
  }

  /// Removes the NaNs and infinities from `add_transposed`'s inputs, and adds each to the sums of only those keys that
  /// give it a nonzero weight.
  [[gnu::noinline]] static void add_non_finite(float* sums, int64_t width, Interval channels, InputBlock* inputs,
                                               int64_t queries, const Block* panels, Interval keys) {
    for (int64_t query = 0; query < queries; ++query) {
      for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
        // An input holds its block's elements in order.
        InputBlock& input = inputs[query / kBlock * channels.size() + channel - channels.begin];
        const float x = take_non_finite<Format>(&input, query % kBlock);
        for (int64_t key = keys.begin; x != 0 && key < keys.end; ++key) {
          const Block& block = panels[key / kPanel * kQueryBlocks + query / kBlock];
          const float weight = Format::weight(block, query % kBlock, key % kPanel);
          if (weight != 0) sums[(key / kPanel * width + channel) * kPanel + key % kPanel] += weight * x;
        }
      }
    }
  }

  /// `sums` are laid out [panel of keys][channel][key].
  void write_transposed(const float* sums, float scale, const TensorView& out) const {
    const int64_t width = out.width();
    const int64_t first = sequence_.keys.begin + first_page_ * kPageTokens;
    const int64_t count = std::min(kSpanTokens, sequence_.keys.end - first);
    for (int64_t key = 0; key < count; key += kLanes) {
      const float* panel = sums + key / kPanel * kPanel * width + key % kPanel;
      for (int64_t channel = 0; channel < width; channel += kLanes) {
        Square square;
        transpose([&](int i) { return channel + i < width ? load(panel + (channel + i) * kPanel) * scale : Floats{}; },
                  [&](int i, Floats column) { square[i] = column; });
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - key); ++i) {
          row_of(out, task_.batch, first + key + i, kv_head_).store(channel, square[i]);
        }
      }
    }
  }

  void write_dq() const {
    for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head) {
      for (int64_t query = task_.queries.begin; query < task_.queries.end; ++query) {
        const float* sums = dq_.data() + row_index(head, query) * key_width_;
        write_row(row_of(gradients_.dq, task_.batch, place(query), head),
                  [&](int64_t i) { return load(sums + i) * args_.scale; });
      }
    }
  }

  const BackwardCall& shared_;
  const StridedAttentionArgs& args_;
  const ops::Attention& call_;
  const ops::AttentionGradients& gradients_;
  ops::Quantized dout_;
  const BackwardTask& task_;
  const StridedSequence& sequence_;
  ScoreModifier modifier_;
  int64_t kv_head_;
  int64_t key_width_;  // Padded to whole blocks.
  int64_t value_width_;
  std::vector<float> dq_;
  std::vector<float> deltas_;

  // The state of the current span:
  int64_t first_page_ = 0;
  Block* keys_ = nullptr;
  Block* keys_by_channel_ = nullptr;
  Block* values_ = nullptr;
  Block* weights_ = nullptr;  // This and `dscores_` cover only the current block of queries.
  Block* dscores_ = nullptr;
  float* dk_ = nullptr;
  float* dv_ = nullptr;
};

BackwardTask whole_head(const StridedAttentionArgs& args, int64_t batch, Interval heads) {
  const StridedSequence& sequence = args.sequences[batch];
  return {batch, heads, {0, sequence.queries.size()}, {0, ceil_div(sequence.keys.size(), kSpanTokens)}};
}

std::vector<BackwardTask> make_tasks(const StridedAttentionArgs& args, bool keep_heads_whole) {
  const int64_t kv_heads = args.call.k.values.shape[2];
  const int64_t count = std::ssize(args.sequences) * kv_heads;
  // In separate tasks, the three gradients take seven matrix products rather than five.
  const bool separate_tasks = !keep_heads_whole && 7 * count < 5 * round_up(count, thread_count());
  std::vector<BackwardTask> tasks;
  for (int64_t index = 0; index < count; ++index) {
    BackwardTask whole =
        whole_head(args, index / kv_heads, share(args.call.q.values.shape[2], kv_heads, index % kv_heads));
    if (!separate_tasks) {
      whole.dq = whole.dkv = true;
      tasks.push_back(whole);
      continue;
    }
    for (int64_t span = 0; span < whole.spans.end; ++span) {
      tasks.push_back({.batch = whole.batch,
                       .heads = whole.heads,
                       .queries = whole.queries,
                       .spans = {span, span + 1},
                       .dkv = true});
    }
    for (int64_t first = 0; first < whole.queries.end; first += 2 * kQueries) {
      tasks.push_back({.batch = whole.batch,
                       .heads = whole.heads,
                       .queries = overlap({first, first + 2 * kQueries}, whole.queries),
                       .spans = whole.spans,
                       .dq = true});
    }
  }
  return tasks;
}

/// Runs one task for each independent part of dbias. The task visits, in order, all the scores to which that part was
/// broadcast.
template <class Format>
void sum_dbias(const BackwardCall& call) {
  const TensorView& dbias = call.gradients.dbias;
  const std::array extents{dbias.shape[0], dbias.shape[1], ceil_div(dbias.shape[2], kQueries)};
  const auto parts = [&](int axis) { return dbias.strides[axis] == 0 ? 1 : extents[axis]; };
  parallel_for(parts(0) * parts(1) * parts(2), [&](int64_t index) {
    const Interval batches = share(extents[0], parts(0), index / parts(2) / parts(1));
    const Interval heads = share(extents[1], parts(1), index / parts(2) % parts(1));
    const Interval blocks = share(extents[2], parts(2), index % parts(2));
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        BackwardTask task = whole_head(call.args, batch, {head, head + 1});
        task.queries = overlap(task.queries, {blocks.begin * kQueries, blocks.end * kQueries});
        task.dbias = true;
        if (!task.queries.empty()) AttentionBackward<Format>(call, task).run();
      }
    }
  });
}

void sum_dsinks(const BackwardCall& call) {
  const TensorView& dsinks = call.gradients.dsinks;
  parallel_for(dsinks.size(), [&](int64_t head) {
    const float sink = row_of(call.rules.sinks)[head];
    double sum = 0;
    for (int64_t batch = 0; batch < std::ssize(call.args.sequences) && sink != -kInfinity; ++batch) {
      const std::vector<float> deltas = compute_deltas(call, whole_head(call.args, batch, {head, head + 1}));
      for (int64_t query = 0; query < std::ssize(deltas); ++query) {
        const float lse = call.at_query(call.args.call.lse, batch, head, query);
        sum -= std::exp(sink - lse - call.remainders.at(batch, head, query)) * deltas[query];
      }
    }
    *dsinks.floats(head) = static_cast<float>(sum);
  });
}

}  // namespace

void strided_attention_backward(const StridedAttentionArgs& args, const ops::AttentionGradients& gradients) {
  // Summing for each head, rather than for each thread, makes the result independent of the thread count.
  const bool relative =
      args.hstu != nullptr && (args.hstu->dposition_bias != nullptr || args.hstu->dtime_bias != nullptr);
  std::vector<BackwardTask> tasks = make_tasks(args, /*keep_heads_whole=*/relative);
  std::vector<RelativeBiasSums> sums(relative ? tasks.size() : 0);
  for (size_t i = 0; i < sums.size(); ++i) tasks[i].relative = &sums[i];
  const BackwardCall call{args, gradients};
  visit_working_format(args.call.q.values.dtype, [&]<class Format>(Format) {
    parallel_for(std::ssize(tasks), [&](int64_t index) { AttentionBackward<Format>(call, tasks[index]).run(); });
    if (gradients.dbias.size() > 0) sum_dbias<Format>(call);
  });
  if (gradients.dsinks) sum_dsinks(call);
  if (relative) write_relative_gradients(args, sums);
}

}  // namespace plait::cpu::PLAIT_ISA
