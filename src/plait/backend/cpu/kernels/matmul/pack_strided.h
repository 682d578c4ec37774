#pragma once

// Packs a patch (a small rectangle) of a caller's matrix into a block of weights or a tile's inputs.
//
// A source is rows of any type, from anywhere in memory. It has `rows`, `width` and `quantized_row(row)`, and if
// `dense`, also `dtype` and `address(row)`. Elements outside a source read as 0.

#include <algorithm>

#include "plait/backend/cpu/kernels/matmul/float_formats.h"
#include "plait/backend/cpu/kernels/strided_row.h"

namespace plait::cpu::PLAIT_ISA {

struct PatchCorner {
  int64_t row;
  int64_t column;
};

/// A matrix as a source, transposed if need be so that it is read along its shorter stride.
class MatrixSource {
 public:
  /// A scale or offset has one row for every `block` rows of the matrix.
  explicit MatrixSource(const ops::Quantized& matrix, int64_t block = 1)
      : is_transposed(block == 1 && matrix.values.strides[0] == 1 && matrix.values.strides[1] != 1),
        matrix_(is_transposed
                    ? ops::Quantized(matrix.values.transposed(), matrix.scale.transposed(), matrix.offset.transposed())
                    : matrix),
        block_(block),
        first_row_(quantized_row_of(matrix_)),
        row_bytes_(bytes_between_rows(matrix_.values)),
        scale_bytes_(bytes_between_rows(matrix_.scale)),
        offset_bytes_(bytes_between_rows(matrix_.offset)) {
    rows = matrix_.values.shape[0];
    width = matrix_.values.shape[1];
    dense = is_dense(matrix_);
    dtype = matrix.values.dtype;
  }

  const std::byte* address(int64_t row) const {
    return static_cast<const std::byte*>(matrix_.values.data) + row * row_bytes_;
  }
  QuantizedRow quantized_row(int64_t row) const {
    QuantizedRow result = first_row_;
    const int64_t shared = block_ > 1 ? row / block_ : row;
    result.values.data += row * row_bytes_;
    if (result.scale) result.scale.data += shared * scale_bytes_;
    if (result.offset) result.offset.data += shared * offset_bytes_;
    return result;
  }

  /// Prefetches one of `parts` shares of a region. It follows the order of memory, which reads a fifth faster than
  /// columns do. If the region is contiguous, it prefetches nothing, and returns the start of the share for the caller
  /// to prefetch.
  const std::byte* prefetch(Interval region_rows, Interval columns, int64_t part, int64_t parts) const {
    region_rows.end = std::min(region_rows.end, rows);
    if (region_rows.empty() || columns.begin >= width || matrix_.values.strides[1] != 1) return nullptr;
    const int64_t first = columns.begin * bit_width(dtype) / 8;
    const int64_t bytes = std::min(columns.end, width) * bit_width(dtype) / 8 - first;
    if (bytes == row_bytes_) return address(region_rows.begin) + region_rows.size() * bytes * part / parts;
    const int64_t lines = ceil_div(bytes, kCacheLine);
    const Interval mine = share(region_rows.size() * lines, parts, part);
    const std::byte* row = address(region_rows.begin + mine.begin / lines) + first;
    for (int64_t i = mine.begin, line = mine.begin % lines; i < mine.end; ++i) {
      prefetch_line(row + line * kCacheLine);
      if (++line == lines) {
        line = 0;
        row += row_bytes_;
      }
    }
    return nullptr;
  }

  bool is_transposed;
  bool dense;
  DType dtype;
  int64_t rows;
  int64_t width;

 private:
  static int64_t bytes_between_rows(const TensorView& part) { return part.strides[0] * bit_width(part.dtype) / 8; }

  ops::Quantized matrix_;
  int64_t block_;
  QuantizedRow first_row_;
  int64_t row_bytes_;
  int64_t scale_bytes_;
  int64_t offset_bytes_;
};

template <class Source>
bool holds_dense(const Source& source, PatchCorner corner, int64_t rows, int64_t columns) {
  return source.dense && corner.row + rows <= source.rows && corner.column + columns <= source.width;
}

using PatchBuffer = std::array<DenseInput, kBlock>;

/// Widens a patch that crosses an edge, or is strided or quantized.
template <class Source>
[[gnu::noinline, gnu::flatten]] void copy_patch(PatchBuffer& copy, const Source& source, PatchCorner corner,
                                                int64_t rows, int64_t columns) {
  const int64_t inside = corner.column < source.width ? std::clamp<int64_t>(source.rows - corner.row, 0, rows) : 0;
  const auto fill = [&](int64_t i, const auto& row) {
    for (int64_t j = 0; j < columns; j += kLanes) copy[i][j / kLanes] = row.load(corner.column + j);
  };
  visit_row_type({.dtype = source.dtype, .stride = source.dense ? 1 : 0}, [&]<class Typed>() {
    for (int64_t i = 0; i < inside; ++i) {
      if constexpr (std::is_same_v<Typed, StridedRow>) {
        fill(i, source.quantized_row(corner.row + i));
      } else {
        fill(i, Typed({.data = const_cast<std::byte*>(source.address(corner.row + i)), .size = source.width}));
      }
    }
  });
  for (int64_t i = inside; i < rows; ++i) {
#pragma GCC unroll 8
    for (Floats& vector : copy[i]) vector = force_register(Floats{});
  }
}

/// Calls `use(load)`, where `load(i, j)` gives the vector that starts i rows and j columns from the corner.
template <class Source, class Use>
[[gnu::always_inline]] inline void read_patch(const Source& source, PatchCorner corner, int64_t rows, int64_t columns,
                                              const Use& use) {
  const auto use_dense = [&]<DType kDtype>() {
    use([&](int64_t i, int64_t j) {
      return load_as_floats(source.address(corner.row + i) + (corner.column + j) * (bit_width(kDtype) / 8), kDtype,
                            kLanes);
    });
  };
  if (!holds_dense(source, corner, rows, columns)) {
    PatchBuffer copy;
    copy_patch(copy, source, corner, rows, columns);
    use([&](int64_t i, int64_t j) { return copy[i][j / kLanes]; });
  } else if (source.dtype == DType::f32) {
    use_dense.template operator()<DType::f32>();
  } else if (source.dtype == DType::bf16) {
    use_dense.template operator()<DType::bf16>();
  } else {
    use_dense.template operator()<DType::f16>();
  }
}

/// Calls `use(k, column)` for `kBlock` columns. The lanes of a column run across rows.
template <class Source, class Use>
[[gnu::always_inline]] inline void read_across(const Source& source, PatchCorner corner, const Use& use) {
  read_patch(source, corner, kLanes, kBlock, [&](const auto& load) {
    for (int k = 0; k < kBlock; k += kLanes) {
      transpose([&](int i) { return load(i, k); }, [&](int i, Floats column) { use(k + i, column); });
    }
  });
}

/// Calls `use(k, one vector of row k)` for `kBlock` rows.
template <class Source, class Use>
[[gnu::always_inline]] inline void read_along(const Source& source, PatchCorner corner, const Use& use) {
  read_patch(source, corner, kBlock, kLanes, [&](const auto& load) {
    for (int k = 0; k < kBlock; ++k) use(k, load(k, 0));
  });
}

template <class Format, class Read>
[[gnu::always_inline]] inline void encode_half(typename Format::Block& block, int half, const Read& read) {
  if constexpr (std::is_same_v<Format, F32Format>) {
    read([&](int k, Floats weights) { store(&block[Format::index(k, half * kLanes)], weights); });
  } else {
    Columns columns;
    read([&](int k, Floats weights) { columns[k] = weights; });
    for (int k = 0; k < kBlock; k += 2) Format::encode_two(block, k, half, columns[k], columns[k + 1]);
  }
}

/// Fills half a block from a source whose rows are outputs.
template <class Format, class Source>
[[gnu::noinline, gnu::flatten]] void pack_across(typename Format::Block& block, int half, const Source& source,
                                                 PatchCorner corner) {
  if constexpr (!std::is_same_v<Format, F32Format>) {
    if (source.dtype == DType::bf16 && holds_dense(source, corner, kLanes, kBlock)) {
      return transpose([&](int i) { return load(source.address(corner.row + i) + 2 * corner.column); },
                       [&](int step, Floats pairs) { store(&block[Format::index(2 * step, half * kLanes)], pairs); });
    }
  }
  encode_half<Format>(block, half, [&](const auto& use) { read_across(source, corner, use); });
}

/// Fills half a block from a source whose rows are inputs.
template <class Format, class Source>
[[gnu::noinline, gnu::flatten]] void pack_along(typename Format::Block& block, int half, const Source& source,
                                                PatchCorner corner) {
#ifdef PLAIT_BF16_DOT
  if (!std::is_same_v<Format, F32Format> && source.dtype == DType::bf16 &&
      holds_dense(source, corner, kBlock, kLanes)) {
    const auto row = [&](int k) { return load<Halves>(source.address(corner.row + k) + 2 * corner.column); };
#pragma GCC unroll 16
    for (int k = 0; k < kBlock; k += 2) store(&block[Format::index(k, half * kLanes)], pair_halves(row(k), row(k + 1)));
    return;
  }
#endif
  encode_half<Format>(block, half, [&](const auto& use) { read_along(source, corner, use); });
}

/// Prepares `kBlock` columns of `count` rows, as `count` input blocks.
template <class Format, class Source>
[[gnu::noinline, gnu::flatten]] void prepare_along(typename Format::InputBlock* inputs, int64_t count,
                                                   const Source& source, PatchCorner corner) {
  read_patch(source, corner, count, kBlock, [&](const auto& load) {
    for (int64_t i = 0; i < count; ++i) {
      DenseInput dense;
#pragma GCC unroll 8
      for (int j = 0; j < kBlock / kLanes; ++j) dense[j] = load(i, j * kLanes);
      Format::prepare(inputs[i], dense);
    }
  });
}

/// Prepares `kBlock` rows of `count` columns, as `count` input blocks.
template <class Format, class Source>
[[gnu::noinline, gnu::flatten]] void prepare_across(typename Format::InputBlock* inputs, int64_t count,
                                                    const Source& source, PatchCorner corner) {
  for (int64_t first = 0; first < count; first += kLanes) {
    std::array<DenseInput, kLanes> dense;
    read_patch(source, {corner.row, corner.column + first}, kBlock, kLanes, [&](const auto& load) {
      for (int k = 0; k < kBlock; k += kLanes) {
        transpose([&](int i) { return load(k + i, 0); }, [&](int i, Floats column) { dense[i][k / kLanes] = column; });
      }
    });
    for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - first); ++i) Format::prepare(inputs[first + i], dense[i]);
  }
}

/// Prepares a tile's inputs, laid out [block][row], from `rows` of a matrix or of its transpose.
template <class Format>
void prepare_inputs(typename Format::InputBlock* inputs, const MatrixSource& matrix, bool transposed, Interval rows,
                    Interval blocks) {
  for (int64_t block = blocks.begin; block < blocks.end; ++block, inputs += rows.size()) {
    if (matrix.is_transposed != transposed) {
      prepare_across<Format>(inputs, rows.size(), matrix, {block * kBlock, rows.begin});
    } else {
      prepare_along<Format>(inputs, rows.size(), matrix, {rows.begin, block * kBlock});
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
