#include "plait/backend/cpu/kernels/packing.h"

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

static_assert(PackedMatrix::kPackAlignment % kPanel == 0);

/// The square of `source` with this corner, one vector a row. Whatever lies outside the source reads as 0.
Square load_square(const TensorView& source, int64_t first_row, int64_t first_column) {
  Square square;
  for (int i = 0; i < kLanes; ++i) {
    const bool inside = first_row + i < source.shape[0] && first_column < source.shape[1];
    square[i] = inside ? load_as_floats(source.address(first_row + i, first_column), source.dtype,
                                        source.shape[1] - first_column)
                       : Floats{};
  }
  return square;
}

/// Fills one half of a block from `source` [outputs, inputs].
void load_half(DenseBlock& dense, int half, const TensorView& source, int64_t first_output, int64_t first_input) {
  for (int k = 0; k < kBlock; k += kLanes) {
    const Square square = source.strides[1] == 1 ? transpose(load_square(source, first_output, first_input + k))
                                                 : load_square(source.transposed(), first_input + k, first_output);
    for (int i = 0; i < kLanes; ++i) dense[k + i][half] = square[i];
  }
}

}  // namespace

int64_t packed_bytes(const PackedMatrix& matrix) {
  return visit_format(matrix.dtype, [&]<class Format>(Format) {
    const Panels<Format> panels(matrix);
    return panels.count * panels.blocks * int64_t{sizeof(typename Format::Block)};
  });
}

void pack(const PackArgs& args) {
  visit_format(args.matrix.dtype, [&]<class Format>(Format) {
    const Panels<Format> panels(args.matrix);
    parallel_for(ceil_div(args.weights.shape[0], panels.width), [&](int64_t panel) {
      const int64_t output = panel * panels.width;
      for (int64_t block = 0; block < panels.blocks; ++block) {
        DenseBlock dense;
        load_half(dense, 0, args.weights, output, block * kBlock);
        if (args.matrix.gated) {
          load_half(dense, 1, args.up, output, block * kBlock);
        } else {
          load_half(dense, 1, args.weights, output + kLanes, block * kBlock);
        }
        Format::encode(panels[args.first_output / panels.width + panel][block], dense);
      }
    });
  });
}

void embed(const EmbedArgs& args) {
  visit_format(args.table.dtype, [&]<class Format>(Format) {
    const Panels<Format> panels(args.table);
    for_rows(std::ssize(args.ids), args.table.inputs, [&](int64_t row) {
      const auto* blocks = panels[args.ids[row] / kPanel];
      float* out = args.out.floats(row);
      for (int k = 0; k < args.table.inputs; ++k) {
        const float weight = Format::weight(blocks[k / kBlock], k % kBlock, args.ids[row] % kPanel);
        out[k] = args.accumulate ? out[k] + weight : weight;
      }
    });
  });
}

}  // namespace plait::cpu::PLAIT_ISA
