#pragma once

#include <algorithm>
#include <cstdint>

namespace plait {

constexpr int64_t kKiB = int64_t{1} << 10;
constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kHugePage = 2 * kMiB;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

/// The half-open interval [begin, end).
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr Interval operator+(int64_t shift) const { return {begin + shift, end + shift}; }
};

/// It may be empty, with a negative size.
constexpr Interval overlap(Interval a, Interval b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

/// One of `parts` consecutive shares of [0, total), whose sizes differ by at most one.
constexpr Interval share(int64_t total, int64_t parts, int64_t part) {
  return {total * part / parts, total * (part + 1) / parts};
}

}  // namespace plait
