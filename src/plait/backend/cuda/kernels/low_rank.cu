// LoRA for a batch whose rows have different adapters: hidden = x·downᵀ, and then out = bias + hidden·up. A row's owner
// is its adapter and expert. Neighbouring rows of one owner share each read of its matrices.

#include <algorithm>
#include <map>
#include <vector>

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

/// A block has up to this many rows, and in the first product this many hidden units.
constexpr int kLowRankTile = 4;

struct DeviceTerm {
  auto operator<=>(const DeviceTerm&) const = default;

  int64_t owner;
  int64_t first_output;
  int64_t outputs;
  int64_t rank;
  const float* down;
  int64_t down_stride;
  const float* up;
  int64_t up_stride;
  int64_t first_hidden = 0;  // Its owner's terms lie side by side in a row of hidden units, each on a new tile.
};

/// A layer's terms in the GPU's memory.
struct TermTable {
  /// Owners without terms may lie beyond the table.
  PLAIT_DEVICE int owner_of(int32_t adapter, int32_t expert) const {
    return adapter >= 0 && expert < experts && adapter * experts + expert < owners ? adapter * experts + expert : -1;
  }

  /// The owner's term for which `matches` holds, or null.
  template <class Predicate>
  PLAIT_DEVICE const DeviceTerm* find(int owner, const Predicate& matches) const {
    if (owner < 0) return nullptr;
    for (int i = starts[owner]; i < starts[owner + 1]; ++i) {
      if (matches(terms[i])) return &terms[i];
    }
    return nullptr;
  }

  const DeviceTerm* terms;
  const int32_t* starts;  // Of each owner's terms, and then their end.
  int experts;
  int owners;
  int hidden_width;
};

struct UploadedTerms {
  UploadedTerms(std::vector<DeviceTerm> terms, int experts) {
    std::ranges::sort(terms);
    const int owners = terms.empty() ? 0 : static_cast<int>(terms.back().owner) + 1;
    std::vector<int32_t> starts(owners + 1);
    std::vector<int64_t> widths(owners + 1);
    for (DeviceTerm& term : terms) {
      ++starts[term.owner + 1];
      term.first_hidden = widths[term.owner];
      widths[term.owner] += round_up(term.rank, kLowRankTile);
    }
    for (int owner = 0; owner < owners; ++owner) starts[owner + 1] += starts[owner];
    const auto term_bytes = std::ssize(std::as_bytes(std::span(terms)));
    const auto start_bytes = std::ssize(std::as_bytes(std::span(starts)));
    memory = allocate_lasting(term_bytes + start_bytes);
    queue_copy(memory.data(), terms.data(), term_bytes);
    queue_copy(memory.data() + term_bytes, starts.data(), start_bytes);
    table = {reinterpret_cast<const DeviceTerm*>(memory.data()),
             reinterpret_cast<const int32_t*>(memory.data() + term_bytes), experts, owners,
             static_cast<int>(std::ranges::max(widths))};
  }

  Buffer memory;
  TermTable table;
};

/// A graph cannot copy from the host, so a layer's terms are uploaded by its first call and kept, like the thread's
/// graphs, until the thread ends.
const TermTable& table_of(std::span<const LowRankTerm> given) {
  int experts = 1;
  for (const LowRankTerm& term : given) experts = std::max(experts, term.expert + 1);
  std::vector<DeviceTerm> terms;
  terms.reserve(given.size());
  for (const auto& [adapter, first_output, down, up, expert] : given) {
    terms.push_back({adapter * experts + expert, first_output, up.width(), down.shape[0], down.floats(),
                     down.strides[0], up.floats(), up.strides[0]});
  }
  thread_local std::map<std::tuple<const Gpu*, int, std::vector<DeviceTerm>>, UploadedTerms> uploaded;
  return uploaded.try_emplace({&current_gpu(), experts, terms}, terms, experts).first->second.table;
}

/// Finds the owners of rows that have been sorted by expert.
struct ExpertOwnersKernel {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE void operator()() const {
    for (int row = thread_index(); row < rows; row += kThreads) owners[row] = -1;
    sync_block();
    for (int i = thread_index(); i < tokens * choices; i += kThreads) {
      if (row_of[i] >= 0) owners[row_of[i]] = table.owner_of(adapters[i / choices], expert_ids[i]);
    }
  }

  TermTable table;
  const int32_t* adapters;
  const int32_t* expert_ids;
  const int32_t* row_of;
  int tokens;
  int choices;
  int rows;
  int32_t* owners;
};

struct LowRankRows {
  struct Run {
    int owner;
    int count;
  };

  PLAIT_DEVICE int owner_of(int row) const {
    return owners != nullptr ? owners[row] : table.owner_of(adapters[row], 0);
  }

  /// The rows of one owner from `first` to the end of its tile. It is empty if an earlier row's run covers this one.
  PLAIT_DEVICE Run run_from(int first) const {
    Run run{owner_of(first), 0};
    if (first % kLowRankTile > 0 && owner_of(first - 1) == run.owner) return run;
    const int end = std::min(first - first % kLowRankTile + kLowRankTile, count);
    while (first + run.count < end && owner_of(first + run.count) == run.owner) ++run.count;
    return run;
  }

  PLAIT_DEVICE float* hidden_of(int64_t row) const { return hidden + row * table.hidden_width; }

  TermTable table;
  const int32_t* adapters;
  const int32_t* owners;  // Null without experts.
  int count;
  float* hidden;
};

struct ProjectDownKernel {
  static constexpr int kThreads = 256;
  using Tile = std::array<std::array<float, kLowRankTile>, kLowRankTile>;  // [row, hidden unit]
  using SharedMemory = std::array<Tile, kThreads / kWarp>;

  PLAIT_DEVICE void operator()(SharedMemory& of_warps) const {
    const int tiles = rows.table.hidden_width / kLowRankTile;
    const int first_row = block_index() / tiles;
    const int first_unit = block_index() % tiles * kLowRankTile;
    const LowRankRows::Run run = rows.run_from(first_row);
    const DeviceTerm* term = rows.table.find(run.owner, [&](const DeviceTerm& each) {
      return each.first_hidden <= first_unit && first_unit < each.first_hidden + each.rank;
    });
    if (run.count == 0 || term == nullptr) return;

    // A short tile repeats its last row or unit.
    std::array<const float*, kLowRankTile> inputs;
    std::array<const float*, kLowRankTile> weights;
    PLAIT_UNROLL
    for (int i = 0; i < kLowRankTile; ++i) {
      inputs[i] = x + (first_row + std::min(i, run.count - 1)) * stride;
      weights[i] = term->down + std::min(first_unit - term->first_hidden + i, term->rank - 1) * term->down_stride;
    }
    Tile sums{};
    PLAIT_UNROLL_SOME
    for (int k = thread_index(); k < width; k += kThreads) {
      PLAIT_UNROLL
      for (int i = 0; i < kLowRankTile * kLowRankTile; ++i)
        sums[i / kLowRankTile][i % kLowRankTile] += inputs[i / kLowRankTile][k] * weights[i % kLowRankTile][k];
    }
    PLAIT_UNROLL
    for (int i = 0; i < kLowRankTile * kLowRankTile; ++i) {
      if (i / kLowRankTile >= run.count) break;
      const float sum = warp_reduce(sums[i / kLowRankTile][i % kLowRankTile], Plus());
      if (thread_index() % kWarp == 0) of_warps[thread_index() / kWarp][i / kLowRankTile][i % kLowRankTile] = sum;
    }
    sync_block();
    const int row = thread_index() / kLowRankTile;
    const int unit = thread_index() % kLowRankTile;
    if (row >= run.count) return;
    float sum = 0;
    for (const Tile& part : of_warps) sum += part[row][unit];
    rows.hidden_of(first_row + row)[first_unit + unit] = sum;
  }

  LowRankRows rows;
  const float* x;
  int64_t stride;
  int width;
};

struct ProjectUpKernel {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE void operator()() const {
    const int pieces = (width + kThreads - 1) / kThreads;
    const int first_row = block_index() / pieces;
    const int output = block_index() % pieces * kThreads + thread_index();
    const LowRankRows::Run run = rows.run_from(first_row);
    if (run.count == 0 || output >= width) return;
    const DeviceTerm* term = rows.table.find(run.owner, [&](const DeviceTerm& each) {
      return each.first_output <= output && output < each.first_output + each.outputs;
    });
    std::array<float, kLowRankTile> sums{};
    if (term != nullptr) {
      const DeviceTerm own = *term;
      PLAIT_UNROLL_SOME
      for (int j = 0; j < own.rank; ++j) {
        const float weight = own.up[j * own.up_stride + output - own.first_output];
        PLAIT_UNROLL
        for (int i = 0; i < kLowRankTile; ++i)
          sums[i] += rows.hidden_of(first_row + std::min(i, run.count - 1))[own.first_hidden + j] * weight;
      }
    }
    const float own_bias = bias != nullptr ? bias[output] : 0;
    PLAIT_UNROLL
    for (int i = 0; i < kLowRankTile; ++i) {
      if (i < run.count) out[(first_row + i) * stride + output] = own_bias + sums[i];
    }
  }

  LowRankRows rows;
  const float* bias;
  float* out;
  int64_t stride;
  int width;
};

}  // namespace

void low_rank(const LowRankArgs& args) {
  const TermTable& table = table_of(args.terms);
  const auto count = static_cast<int>(args.x.shape[0]);
  int32_t* owners = nullptr;
  if (args.row_of) {
    owners = scratch<int32_t>(ScratchArea::second, count);
    launch(1, ExpertOwnersKernel{table, args.adapters.data(), static_cast<const int32_t*>(args.expert_ids.data),
                                 static_cast<const int32_t*>(args.row_of.data), static_cast<int>(args.row_of.shape[0]),
                                 static_cast<int>(args.row_of.width()), count, owners});
  }
  const LowRankRows rows{table, args.adapters.data(), owners, count,
                         scratch<float>(ScratchArea::third, int64_t{count} * table.hidden_width)};
  launch(int64_t{count} * table.hidden_width / kLowRankTile,
         ProjectDownKernel{rows, args.x.floats(), args.x.strides[0], static_cast<int>(args.x.width())});
  launch(count * ceil_div(args.out.width(), ProjectUpKernel::kThreads),
         ProjectUpKernel{rows, args.bias, args.out.floats(), args.out.strides[0], static_cast<int>(args.out.width())});
}

}  // namespace plait::cuda
