// Moving the rows of jagged tensors.

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Copying this many bytes takes about as long as the arithmetic on one element.
constexpr int64_t kBytesPerElement = 16;

/// Moves the rows of a jagged tensor to its padded form, or back.
class JaggedConverter {
 public:
  enum class Conversion : uint8_t { to_dense, to_jagged };

  JaggedConverter(const ops::Jagged& call, Conversion conversion)
      : call_(call), conversion_(conversion), levels_(std::ssize(call.offsets)) {
    const int64_t element_bytes = bit_width(call.values.dtype) / 8;
    bytes_under_[levels_] = (call.values.rank == 2 ? call.values.width() : 1) * element_bytes;
    for (int64_t level = levels_ - 1; level >= 0; --level)
      bytes_under_[level] = bytes_under_[level + 1] * call.dense.shape[level + 1];
    const std::span padding(call.padding.address(), call.padding ? element_bytes : 0);
    pads_with_zeros_ = std::ranges::all_of(padding, [](std::byte byte) { return byte == std::byte{0}; });
    for (size_t i = 0; !pads_with_zeros_ && i < pattern_.size(); ++i) pattern_[i] = padding[i % padding.size()];
  }

  void run() const {
    const int64_t batch = call_.dense.shape[0];
    for_rows(batch, bytes_under_[0] / kBytesPerElement,
             [&](int64_t b) { move(0, b, call_.dense.address() + b * bytes_under_[0]); });
    if (conversion_ == Conversion::to_jagged) zero_rows({rows_under(0, {0, batch}).end, call_.values.shape[0]});
  }

 private:
  static constexpr int64_t kPatternBytes = 1024;

  std::byte* row(int64_t number) const { return call_.values.address() + number * bytes_under_[levels_]; }
  void zero_rows(Interval rows) const { std::fill(row(rows.begin), row(rows.end), std::byte{0}); }

  Interval rows_under(int64_t level, Interval parts) const {
    for (; level < levels_; ++level)
      parts = {index_of(call_.offsets[level], parts.begin), index_of(call_.offsets[level], parts.end)};
    return parts;
  }

  void move(int64_t level, int64_t part, std::byte* dense) const {
    const Interval inner{index_of(call_.offsets[level], part), index_of(call_.offsets[level], part + 1)};
    const int64_t kept = std::min(inner.size(), call_.dense.shape[level + 1]);
    const int64_t step = bytes_under_[level + 1];
    if (level + 1 < levels_) {
      for (int64_t i = 0; i < kept; ++i) move(level + 1, inner.begin + i, dense + i * step);
    } else if (conversion_ == Conversion::to_dense) {
      std::copy_n(row(inner.begin), kept * step, dense);
    } else {
      std::copy_n(dense, kept * step, row(inner.begin));
    }
    if (conversion_ == Conversion::to_dense) return pad(dense + kept * step, bytes_under_[level] - kept * step);
    zero_rows(rows_under(level + 1, {inner.begin + kept, inner.end}));
  }

  void pad(std::byte* out, int64_t bytes) const {
    if (pads_with_zeros_) return static_cast<void>(std::fill_n(out, bytes, std::byte{0}));
    for (int64_t done = 0; done < bytes; done += kPatternBytes)
      std::copy_n(pattern_.data(), std::min(kPatternBytes, bytes - done), out + done);
  }

  const ops::Jagged& call_;
  Conversion conversion_;
  int64_t levels_;
  std::array<int64_t, ops::Jagged::kMaxLevels + 1> bytes_under_{};  // Of `dense`, under one part of each level.
  bool pads_with_zeros_;
  std::array<std::byte, kPatternBytes> pattern_{};
};

}  // namespace

void jagged_to_dense(const ops::Jagged& call) { JaggedConverter(call, JaggedConverter::Conversion::to_dense).run(); }

void dense_to_jagged(const ops::Jagged& call) { JaggedConverter(call, JaggedConverter::Conversion::to_jagged).run(); }

void copy_many(std::span<const ByteCopy> copies) {
  int64_t bytes = 0;
  for (const ByteCopy& each : copies) bytes += each.bytes;
  if (bytes == 0) return;
  for_rows(std::ssize(copies), bytes / std::ssize(copies) / kBytesPerElement,
           [&](int64_t i) { std::copy_n(copies[i].from, copies[i].bytes, copies[i].to); });
}

}  // namespace plait::cpu::PLAIT_ISA
