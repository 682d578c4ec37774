#pragma once

// Ways to spread work over a grid, and over the threads of a block.

#include <array>
#include <limits>

#include "plait/backend/cuda/hardware.h"
#include "plait/backend/cuda/queue.h"
#include "plait/core/check.h"
#include "plait/core/integers.h"

namespace plait::cuda {

template <class Kernel>
void launch(int64_t blocks, const Kernel& kernel) {
  require(blocks <= std::numeric_limits<int32_t>::max(), "the call is too large for a GPU: it needs ", blocks,
          " blocks of threads");
  if (blocks > 0)
    check(start(kernel, static_cast<unsigned>(blocks), current_stream(), kernels_may_overlap()), "launching a kernel");
}

/// Each warp takes one run of one row.
template <class Body>
struct ElementwiseKernel {
  static constexpr int kThreads = 128;

  PLAIT_DEVICE void operator()() const {
    const int64_t warp = int64_t{block_index()} * (kThreads / kWarp) + thread_index() / kWarp;
    const int64_t row = warp / runs;
    const int64_t first = warp % runs * run;
    if (row >= rows) return;
    PLAIT_NO_UNROLL
    for (int64_t i = first + thread_index() % kWarp; i < first + run && i < width; i += kWarp) body(row, i);
  }

  int64_t rows;
  int64_t width;
  int64_t run;
  int64_t runs;
  Body body;
};

/// Calls `body(row, column)` for each element.
template <class Body>
void for_elements(int64_t rows, int64_t width, const Body& body) {
  // Until the GPU is full, one thread for each element is fastest.
  const int64_t run = rows * width > int64_t{4096} * current_gpu().multiprocessors ? 8 * kWarp : kWarp;
  const int64_t runs = ceil_div(width, run);
  using Kernel = ElementwiseKernel<Body>;
  launch(ceil_div(rows * runs, Kernel::kThreads / kWarp), Kernel{rows, width, run, runs, body});
}

/// The same for a tensor of any rank, whose rows are numbered as in `FlatView`.
template <class Body>
void for_elements(const TensorView& like, const Body& body) {
  if (like.size() > 0) for_elements(like.size() / like.width(), like.width(), body);
}

struct Plus {
  template <class T>
  PLAIT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  PLAIT_DEVICE T operator()(T a, T b) const {
    return b > a ? b : a;
  }
};

/// Loops over [0, count) that all threads of a block enter together. `sum`, `highest` and `scan` are barriers, and give
/// every thread the result. Except in `scan`, index i belongs to thread i % kThreads.
template <int kThreads>
struct ThreadBlock {
  /// Calls `use(i, find(i))`. Several calls of `find` come before the first `use`, so that their loads overlap.
  template <class Find, class Use>
  static PLAIT_DEVICE void each(int64_t count, const Find& find, const Use& use) {
    constexpr int kTogether = 4;
    for (int64_t first = thread_index(); first < count; first += kTogether * kThreads) {
      std::array<decltype(find(first)), kTogether> found{};
      PLAIT_UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (first + j * kThreads < count) found[j] = find(first + j * kThreads);
      }
      PLAIT_UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (first + j * kThreads < count) use(first + j * kThreads, found[j]);
      }
    }
  }

  /// This thread's share of a reduction.
  template <class T, class Term, class Join>
  static PLAIT_DEVICE T fold(int64_t count, T own, const Term& term, Join join) {
    each(count, term, [&](int64_t, T value) { own = join(own, value); });
    return own;
  }

  /// A thread adds its few terms in their own type, and the block adds in `Total`.
  template <class Total, class Term>
  static PLAIT_DEVICE Total sum(int64_t count, const Term& term) {
    return block_reduce<kThreads, Total>(fold(count, decltype(term(count)){}, term, Plus()), Plus());
  }

  template <class T, class Term>
  static PLAIT_DEVICE T highest(int64_t count, T floor, const Term& term) {
    return block_reduce<kThreads>(fold(count, floor, term, Max()), Max());
  }

  /// Calls `visit(i, term(i), the sum of the terms before it)`, and returns the sum of all.
  template <class Term, class Visit>
  static PLAIT_DEVICE auto scan(int64_t count, const Term& term, const Visit& visit) {
    using T = decltype(term(count));
    constexpr int kEach = 4;
    T done{};
    for (int64_t start = 0; start < count; start += kEach * kThreads) {
      const int64_t first = start + kEach * thread_index();
      std::array<T, kEach> terms{};
      PLAIT_UNROLL
      for (int j = 0; j < kEach; ++j) {
        if (first + j < count) terms[j] = term(first + j);
      }
      T total{};
      T before = done + block_sum_before<kThreads>(terms[0] + terms[1] + terms[2] + terms[3], total);
      PLAIT_UNROLL
      for (int j = 0; j < kEach; ++j) {
        if (first + j < count) visit(first + j, terms[j], before);
        before += terms[j];
      }
      done += total;
    }
    sync_block();
    return done;
  }
};

}  // namespace plait::cuda
