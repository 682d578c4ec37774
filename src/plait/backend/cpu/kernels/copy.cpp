// Copies of bytes and of rows, and conversion to f32.

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/simd/vector.h"

namespace plait::cpu::PLAIT_ISA {

void copy(void* destination, const void* source, int64_t bytes) {
  const int64_t pieces = ceil_div(bytes, 64 * kKiB);
  parallel_for(pieces, [&](int64_t piece) {
    const Interval mine = share(bytes, pieces, piece);
    std::memcpy(static_cast<char*>(destination) + mine.begin, static_cast<const char*>(source) + mine.begin,
                mine.size());
  });
}

void copy_non_temporal(std::span<std::byte> to, const std::byte* from) {
  const int64_t size = std::ssize(to);
  int64_t at = std::min<int64_t>(size, -reinterpret_cast<uintptr_t>(to.data()) % kCacheLine);
  std::memcpy(to.data(), from, at);
  for (; at + kCacheLine <= size; at += kCacheLine) {
    for (int64_t i = at; i < at + kCacheLine; i += sizeof(Words)) store_non_temporal(&to[i], load<Words>(from + i));
  }
  std::memcpy(to.data() + at, from + at, size - at);
  fence_non_temporal();
}

void widen(const TensorView& source, const TensorView& out) {
  const int64_t width = source.shape[1];
  for_rows(source.shape[0], width, [&](int64_t row) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store_some(out.floats(row, i), width - i, load_as_floats(source.address(row, i), source.dtype, width - i));
    }
  });
}

void gather(const GatherArgs& args) {
  const int64_t width = args.x.shape[1];
  for_rows(std::ssize(args.rows), width,
           [&](int64_t row) { std::copy_n(args.x.floats(args.rows[row]), width, args.out.floats(row)); });
}

}  // namespace plait::cpu::PLAIT_ISA
