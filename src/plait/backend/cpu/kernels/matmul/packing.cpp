#include "plait/backend/cpu/kernels/matmul/packing.h"

#include <cmath>
#include <numeric>

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/matmul/quantize.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

static_assert(PackedMatrix::kPackAlignment % kPanel == 0);

/// Loads the square of `source` with this corner, one vector for each row. Elements outside the source read as 0.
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

/// A square of `source` [outputs, inputs] whose lanes run along `axis`.
Square load_oriented(const TensorView& source, int axis, int64_t first_output, int64_t first_input) {
  const int stored_axis = source.strides[1] == 1 ? 1 : 0;
  const Square square = stored_axis == 1 ? load_square(source, first_output, first_input)
                                         : load_square(source.transposed(), first_input, first_output);
  return axis == stored_axis ? square : transpose(square);
}

Columns load_columns(const TensorView& source, int64_t first_output, int64_t first_input) {
  Columns columns;
  for (int k = 0; k < kBlock; k += kLanes) {
    std::ranges::copy(load_oriented(source, 0, first_output, first_input + k), &columns[k]);
  }
  return columns;
}

DenseBlock load_block(const PackArgs& args, int64_t first_output, int64_t first_input) {
  return {load_columns(args.weights, first_output, first_input),
          args.matrix.gated ? load_columns(args.up, first_output, first_input)
                            : load_columns(args.weights, first_output + kLanes, first_input)};
}

void choose_gains(const PackArgs& args, float* gains, int64_t count) {
  parallel_for(count / kLanes, [&](int64_t vector) {
    Floats squares{};
    for (const TensorView& source : {args.weights, args.up}) {
      for (int64_t output = 0; output < source.shape[0]; output += kLanes) {
        for (const Floats row : load_oriented(source, 1, output, vector * kLanes)) squares = fma(row, row, squares);
      }
    }
    store(gains + vector * kLanes, squares < kInfinity ? squares : Floats{});
  });
  const double mean = std::accumulate(gains, gains + count, 0.0) / static_cast<double>(args.matrix.inputs);
  for (int64_t k = 0; k < count; ++k) gains[k] = gain_for(gains[k], mean);
}

void quantize_and_pack(const PackArgs& args) {
  const IntegerPanels panels(args.matrix);
  float* const gains = panels.gains();
  if (gains != nullptr && args.first_output == 0) choose_gains(args, gains, panels.groups * panels.group);
  parallel_for(ceil_div(args.weights.shape[0], panels.width), [&](int64_t panel) {
    std::array<DenseBlock, kChunk / kBlock> dense;
    LooseChunk loose;
    for (int64_t chunk = 0; chunk < panels.chunks; ++chunk) {
      const int64_t blocks = ceil_div(panels.groups_in(chunk) * panels.group, kBlock);
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t input = chunk * kChunk + block * kBlock;
        dense[block] = load_block(args, panel * panels.width, input);
        for (int k = 0; gains != nullptr && k < kBlock; ++k) {
          for (Columns& half : dense[block]) half[k] *= 1 / gains[input + k];
        }
      }
      quantize_weights(panels, std::span(dense).first(blocks), loose);
      panels.write(args.first_output / panels.width + panel, chunk, loose);
    }
  });
}

/// Calls `use(input, weight)` for each weight of an output.
template <class Use>
void dequantize_output(const IntegerPanels& panels, int64_t output, int64_t inputs, const Use& use) {
  const auto read = visit_elements(panels, []<class Stored>(Stored) { return &Stored::read; });
  const int64_t half = output % kPanel / kLanes;
  const int64_t lane = output % kLanes;
  const float* const gains = panels.gains();
  const int32_t* const order = panels.order();
  ChunkScales scales;
  for (int64_t index = 0; index < panels.chunks; ++index) {
    std::byte* const chunk = panels.chunk(output / kPanel, index);
    panels.expand_scales(chunk, panels.groups_in(index), scales);
    const Words* const stored = panels.elements(chunk, panels.groups_in(index));
    uint32_t step = 0;
    for (int64_t input = index * kChunk, k = 0; k < kChunk && input < inputs; ++input, ++k, step >>= 8) {
      if (k % 4 == 0) {
        const int64_t within = k % panels.group;
        const Words* group = stored + (k - within) * kPanel * panels.bits / 8 / int64_t{sizeof(Words)};
        step = read(group, static_cast<int>(within / 2 + half), panels.code_book)[lane];
      }
      const int64_t block = k * panels.chunk_scales / kChunk;
      const int level = static_cast<int>(step & 0xFF) - panels.offset;
      float weight = scales.scales[block][half][lane] * static_cast<float>(level);
      if (panels.format.shift != Shift::none) weight += scales.minima[block][half][lane];
      use(order != nullptr ? order[input] : input, gains != nullptr ? weight * gains[input] : weight);
    }
  }
}

/// `read(output, use)` calls `use(input, weight)` for each weight of a row of the table.
template <class Read>
void embed_rows(const EmbedArgs& args, const Read& read) {
  for_rows(std::ssize(args.ids), args.table.inputs, [&](int64_t row) {
    const int32_t wanted = args.first_row + args.ids[row];
    const bool absent = args.ids[row] == args.padding_id || wanted < 0 || wanted >= args.table.outputs;
    const float scale = absent ? 0 : args.scale;
    float* const out = args.out.floats(row);
    read(absent ? 0 : wanted,
         [&](int64_t k, float weight) { out[k] = args.accumulate ? out[k] + scale * weight : scale * weight; });
  });
}

}  // namespace

int64_t packed_bytes(const PackedMatrix& matrix) {
  if (!is_float(matrix.format)) return IntegerPanels(matrix).bytes();
  return visit_float_format(matrix.format, [&]<class Format>(Format) { return FloatPanels<Format>(matrix).bytes(); });
}

void pack(const PackArgs& args) {
  if (!is_float(args.matrix.format)) return quantize_and_pack(args);
  visit_float_format(args.matrix.format, [&]<class Format>(Format) {
    const FloatPanels<Format> panels(args.matrix);
    parallel_for(ceil_div(args.weights.shape[0], panels.width), [&](int64_t panel) {
      for (int64_t block = 0; block < panels.blocks; ++block) {
        Format::encode(panels[args.first_output / panels.width + panel][block],
                       load_block(args, panel * panels.width, block * kBlock));
      }
    });
  });
}

void embed(const EmbedArgs& args) {
  const int64_t inputs = args.table.inputs;
  if (!is_float(args.table.format)) {
    const IntegerPanels panels(args.table);
    return embed_rows(args, [&](int32_t output, const auto& use) { dequantize_output(panels, output, inputs, use); });
  }
  visit_float_format(args.table.format, [&]<class Format>(Format) {
    const FloatPanels<Format> panels(args.table);
    embed_rows(args, [&](int32_t output, const auto& use) {
      const auto* blocks = panels[output / kPanel];
      for (int k = 0; k < inputs; ++k) use(k, Format::weight(blocks[k / kBlock], k % kBlock, output % kPanel));
    });
  });
}

}  // namespace plait::cpu::PLAIT_ISA
